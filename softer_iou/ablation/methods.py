"""The default rows: each method at its published settings, and the papers' cumulative steps."""

from softer_iou.postprocess import Pipeline

BASELINE = "NMS"
CONFIGURED = "As configured"
TUNED = "Tuned"
METHODS = {
    BASELINE: "nms",
    "DIoU-NMS": "nms(overlap='diou')",
    "Matrix NMS": "matrix_nms",
    "Soft-NMS, linear": "soft_nms(method='linear')",
    "Soft-NMS, Gaussian": "soft_nms",
    "Soft-NMS, Gompertz": "soft_nms(method='gompertz')",
    "Score voting": "nms | score_vote",
    "Softer-NMS": "softer_nms",
    "Variance voting": "nms | variance_vote",
    "Soft-NMS + variance voting": "soft_nms | variance_vote",
    "IoU-guided NMS": "iou_guided_nms",
    "Guided NMS + refinement": "iou_guided_nms | refine(step_size=0.5)",
    "Rescoring": "rescore | nms",
    "Rescoring + refinement": "rescore | nms | refine(top=20)",
    "Second regression": "regress | nms",
    "Regression + rescoring": "regress | rescore | nms",
    "Regression, all steps": "regress | rescore | soft_nms | variance_vote(sigma_t=0.005)",
    "Second class score": "reclassify | nms",
    "All steps": "reclassify | regress | rescore | soft_nms | variance_vote(sigma_t=0.005)",
}
_LACKS = {
    "box_std": "σ from the variance head",
    "pred_iou": "predicted IoU from the IoU head",
    "next_scores": "an IoU head with a classifier",
    "context": "a running model with the IoU head",
    "features": "the box head's features",
}


def capped(spec: str, cap: int) -> Pipeline:
    """The pipeline `spec`, ending in `top(cap)` unless it sets a cap of its own."""
    pipeline = Pipeline(spec)
    if any(step.stage.name == "top" for step in pipeline.steps):
        return pipeline
    return Pipeline(f"{pipeline} | top({cap})")


def describe_missing(needs: frozenset[str]) -> str:
    """What a source lacks, in words. Without an IoU head, what else that head would give goes unsaid."""
    if "pred_iou" in needs:
        needs &= {"pred_iou", "box_std"}
    return " and ".join(sorted({_LACKS.get(need, "an IoU head that regresses boxes") for need in needs}))
