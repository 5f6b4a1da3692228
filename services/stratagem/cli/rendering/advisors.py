"""The text form of an advisor's training summaries, receipts, versions and status."""

from stratagem.agent.advisor import Overview, Receipt, Version
from stratagem.agent.advisor.messages import Drift, NetworkTrial, Summary
from stratagem.cli.output import escape_control_characters
from stratagem.cli.rendering.tables import format_table
from stratagem.formatting.advisors import build_trial_rows
from stratagem.formatting.values import format_count

_VERSION_METRIC_HEADER = ("trained on", "holdout", "log loss", "champion log loss", "top-1 accuracy")


def format_training_summary(summary: Summary) -> str:
    """Return the cross-validation results, any MLP grid search, and the weight or importance of each feature."""
    sections = [
        f"Trained {summary.model} on {format_count(summary.decisions, 'decisions')} about {summary.people:,} people.",
        format_table(build_trial_rows(summary)),
    ]
    if summary.networks:
        header = ["hidden", "trained on", "MSE", "r", "J", "AIC", "MDL"]
        sections.append(format_table([header, *map(_build_network_row, summary.networks)]))
    value_label = "weight" if summary.weights else "importance"
    value_by_feature = summary.weights or summary.importance
    features = sorted(value_by_feature, key=lambda feature: -value_by_feature[feature])
    feature_rows = [[feature, f"{value_by_feature[feature]:.3f}"] for feature in features]
    sections.append(format_table([["feature", value_label], *feature_rows]))
    if summary.threshold:
        sections.append(f"Decision threshold: the best candidate needs a probability of {summary.threshold:.3f}.")
    if summary.ignored:
        sections.append(escape_control_characters(f"Not used: {', '.join(summary.ignored)}."))
    return "\n\n".join(sections)


def format_receipt(receipt: Receipt) -> str:
    """Return the counts of recorded decisions, on one line."""
    count_by_label = {"added": receipt.added, "corrected": receipt.corrected, "already recorded": receipt.repeated}
    counts = ", ".join(f"{count:,} {label}" for label, count in count_by_label.items() if count)
    text = f"{counts}; {format_count(receipt.decisions, 'decisions')} in total."
    if receipt.unlisted:
        text += f' {", ".join(receipt.unlisted)} was not ranked, and counts as "none of these".'
    return escape_control_characters(text)


def format_new_version(version: Version) -> str:
    """Return the training summary of `version`, and whether it was promoted."""
    return f"{format_training_summary(version.summary)}\n\n{_format_promotion(version)}"


def format_background_outcome(overview: Overview) -> str:
    """Return the error of the last background retraining, or whether its version was promoted."""
    if overview.problem:
        return escape_control_characters(f"No new version: {overview.problem}")
    return _format_promotion(overview.versions[-1])


def format_overview(overview: Overview) -> str:
    """Return a table of the model versions, with notes on drift and on the background training."""
    rows = [["version", "model", *_VERSION_METRIC_HEADER, "status"]]
    rows += [_build_version_row(version, overview.serving) for version in overview.versions]
    title = f"{overview.name} has {format_count(overview.decisions, 'decisions')}."
    sections = [escape_control_characters(title), format_table(rows)]
    if overview.drift:
        sections.append(_format_drift(overview.drift))
    if overview.training:
        sections.append("A new version is being trained.")
    if overview.problem:
        sections.append(escape_control_characters(f"The last retraining failed: {overview.problem}"))
    return "\n\n".join(sections)


def _build_network_row(trial: NetworkTrial) -> list[str]:
    """Return the row of one grid point. An asterisk marks the selected one."""
    return [
        f"{trial.hidden} *" if trial.selected else str(trial.hidden),
        f"{trial.share:.0%}",
        *(f"{value:.4f}" for value in (trial.mse, trial.r)),
        *(f"{value:,.1f}" for value in (trial.j, trial.aic, trial.mdl)),
    ]


def _build_version_row(version: Version, serving_number: int) -> list[str]:
    """Return the row of one version. Version 0 has no metrics."""
    metrics = [""] * len(_VERSION_METRIC_HEADER)
    champion_metrics = version.rival
    if version.recent and champion_metrics:
        metrics = [
            f"{version.first:,}..{version.last:,}",
            f"{version.tested_on:,}",
            f"{version.recent.log_loss:.4f}",
            f"{champion_metrics.log_loss:.4f}",
            f"{version.recent.top1:.1%}",
        ]
    status = ""
    if version.number == serving_number:
        status = "serving"
    elif version.promoted:
        status = "replaced"
    return [str(version.number), version.summary.model, *metrics, status]


def _format_promotion(version: Version) -> str:
    """Return the result of the comparison of a trained version with the champion."""
    champion_metrics = version.rival
    assert version.recent is not None
    assert champion_metrics is not None
    outcome = "is now serving" if version.promoted else "is stored, and was not promoted"
    text = (
        f"Version {version.number} {outcome}: log loss {version.recent.log_loss:.4f} against "
        f"{champion_metrics.log_loss:.4f} on the last {format_count(version.tested_on, 'decisions')}."
    )
    if version.drift:
        text += f"\n{_format_drift(version.drift)}"
    return text


def _format_drift(drift: Drift) -> str:
    """Return the change point, and the direction of each changed weight in order of significance."""
    shifts = sorted(drift.shifts.items(), key=lambda item: -abs(item[1]))
    changes = ", ".join(f"{'more' if z_score > 0 else 'less'} weight on {feature}" for feature, z_score in shifts)
    text = f"The preferences changed after about decision {drift.after:,} (p < {drift.p:.1g}): {changes}."
    return escape_control_characters(text)
