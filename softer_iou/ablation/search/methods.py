"""The rows of the table: what the user has, each method at its published settings, and what was learned."""

from softer_iou.ablation.labelled import LabelledCandidates
from softer_iou.detectors.run import Run
from softer_iou.postprocess import Pipeline

GIVEN, CONFIGURED, NMS, TUNED = "As given", "As configured", "NMS", "Tuned"
CORRECTED, CORRECTED_AFTER_BRANCH = "Correction from the boxes alone", "Correction after the IoU branch"
METHODS = {
    NMS: "nms",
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
ENSEMBLE_METHODS = {
    NMS: "nms",
    "Soft-NMS, Gaussian": "soft_nms",
    "Weighted box fusion": "wbf",
    "Fusion, one box from each": "nms | fuse",
}
_LACKS = {
    "box_std": "σ from the variance branch",
    "pred_iou": "predicted IoU from the IoU branch",
    "next_scores": "an IoU branch with a classifier",
    "context": "a running model with the IoU branch, without tiles or flips",
    "features": "the box head's features",
}


def capped(spec: str | Pipeline, cap: int) -> Pipeline:
    """The pipeline `spec`, ending in `top(cap)` unless it sets a cap of its own."""
    pipeline = Pipeline(spec)
    return pipeline if any(step.stage.name == "top" for step in pipeline.steps) else pipeline | f"top({cap})"


def single_detectors(run: Run, cap: int) -> dict[str, Pipeline]:
    """What the owner of an ensemble had: each of its detectors, as given and after NMS."""
    return {
        f"Only {index + 1}, {name}{words}": Pipeline(f"source({index}){stages}")
        for index, (name, _) in enumerate(run.sources)
        for words, stages in [("", ""), (", after NMS", f" | nms | top({cap})")]
    }


def lacking(pipeline: Pipeline, fields: frozenset[str], split: LabelledCandidates) -> str:
    """What `pipeline` would need beyond `fields` and the scores of `split`, in words; "" if nothing."""
    needs = pipeline.needs - fields
    if "pred_iou" not in fields and needs - {"box_std", "features"}:
        return "an IoU branch"
    if not needs and pipeline.needs_probabilities and not split.has_probabilities:
        return "scores from 0 to 1 (some are negative, as logits are: apply a sigmoid first)"
    return " and ".join(sorted({_LACKS.get(need, "an IoU branch that regresses boxes") for need in needs}))
