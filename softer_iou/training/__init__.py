"""One loop for all that learns, with its checkpoints, run folder and launch. Imports no Detectron2."""
