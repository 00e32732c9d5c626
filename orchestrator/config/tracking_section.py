"""The `tracking` section."""

from orchestrator.config.values import Section


class TrackingSection(Section):
    pass
