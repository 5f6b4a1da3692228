"""The HTML report of an advisor's model: feature importance, ROC curve and calibration curve."""

from stratagem.agent.advisor.messages import Curves, Summary
from stratagem.formatting.advisors import build_trial_rows
from stratagem.reports.charts import GRAY, build_axis, build_bar_chart, build_figure
from stratagem.reports.page import Section, render_page

_MAX_FEATURES = 40
_DIAGONAL = {"x": [0, 1], "y": [0, 1], "mode": "lines", "line": {"color": GRAY, "dash": "dot"}, "hoverinfo": "skip"}


def advisor_report(name: str, summary: Summary) -> str:
    """Render the report of an advisor's model.

    Args:
        name: The advisor's name, for the title.
        summary: The `summary` of a `Scorer` or of a `Version`. An untrained model has no curves.

    Returns:
        The text of a self-contained HTML page.
    """
    summary_rows = [
        ["model", summary.model],
        ["decisions", f"{summary.decisions:,}"],
        ["people", f"{summary.people:,}"],
    ]
    sections = [_build_importance_section(summary.importance or summary.weights)]
    if summary.curves:
        sections.append(Section("Models", rows=build_trial_rows(summary)))
        sections.append(_build_roc_section(summary.curves))
        sections.append(_build_calibration_section(summary.curves))
    return render_page(f"Advisor {name}", summary_rows, sections)


def _build_importance_section(importance: dict[str, float]) -> Section:
    """Chart the most important features."""
    features = sorted(importance, key=lambda feature: -importance[feature])[:_MAX_FEATURES]
    figure = build_bar_chart(features, [importance[feature] for feature in features], "relative importance")
    return Section("Feature importance", "How much each feature separates the candidates within a case.", figure)


def _build_roc_section(curves: Curves) -> Section:
    """Chart the receiver operating characteristic."""
    trace = {"x": curves.false_rate, "y": curves.true_rate, "mode": "lines"}
    figure = build_figure([trace, _DIAGONAL], build_axis("false positive rate"), build_axis("true positive rate"))
    note = f"Over the candidates of held-out people. The area under the curve (AUC) is {curves.area:.3f}."
    return Section("ROC curve", note, figure)


def _build_calibration_section(curves: Curves) -> Section:
    """Chart the reliability diagram."""
    trace = {"x": curves.predicted, "y": curves.observed, "mode": "lines+markers"}
    figure = build_figure([trace, _DIAGONAL], build_axis("predicted probability"), build_axis("observed frequency"))
    return Section("Calibration", "The same candidates, binned by predicted probability.", figure)
