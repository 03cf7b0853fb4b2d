"""Networks in plain torch, on tensors: the IoU branch and its heads, the corrector and the removers."""
