"""A self-contained HTML report on runs and evaluations: tables, charts and samples."""

from jaxdistill.reporting.page import write_figure, write_report

__all__ = ["write_figure", "write_report"]
