"""Formatting of an advisor's model comparison."""

from stratagem.agent.advisor.messages import Summary
from stratagem.formatting.values import Rows

_LABEL_BY_MODEL = {"guess": "baseline (no features)"}


def build_trial_rows(summary: Summary) -> Rows:
    """Return a header, and the cross-validation metrics of each candidate model on held-out people."""
    rows = [["cross-validation", "log loss", "top-1 accuracy", "row accuracy"]]
    for trial in summary.trials:
        label = _LABEL_BY_MODEL.get(trial.model, trial.model)
        rows.append([label, f"{trial.log_loss:.4f}", f"{trial.top1:.1%}", f"{trial.correct:.1%}"])
    return rows
