"""The metrics, plots and HTML pages of reports."""
