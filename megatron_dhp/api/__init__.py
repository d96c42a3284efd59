"""DHP in a training loop of your own. See docs/api.md."""

from megatron_dhp.api.job import Job
from megatron_dhp.api.model import PlannedModel
from megatron_dhp.api.samples import Sample, TokenValues, Trained

__all__ = ["Job", "PlannedModel", "Sample", "TokenValues", "Trained"]
