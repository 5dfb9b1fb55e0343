"""What a model holds once it has been adapted to a site."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor, nn

from tcri_lightning.core.results import Calibration
from tcri_lightning.models.network import Front, Network
from tcri_lightning.shift.adapter import FEATURES, INPUTS, Adapter


@dataclass(frozen=True)
class Adaptation:
    """What adapting to a site did.

    Attributes:
        site: The name of the file or folder that held the rows.
        rows: How many there were.
        labelled: How many of them had a label.
        used: What changed the predictions: any of prevalence, relearning and labels. If it is
            empty, the stable predictor was kept.
        summary: What was done, and why the rest was not, in plain words.
    """

    site: str
    rows: int
    labelled: int
    used: list[str]
    summary: list[str]

    @property
    def label(self) -> str:
        """What stands beside the model's scores and predictions."""
        if not self.used:
            return f"not adapted to {self.site}: the stable predictor was kept"
        labels = f"with {self.labelled:,} labels" if self.labelled else "without labels"
        return f"adapted to {self.site}, {labels}"


class Adapted(nn.Module):
    """An adaptation, its adapter if it changed anything, and checksums of the site's rows.

    Attributes:
        calibration: The errors on the site's labelled rows, if there were enough.
    """

    def __init__(
        self,
        record: Adaptation,
        adapter: Adapter | None,
        seen: Tensor,
        calibration: Calibration | None = None,
    ) -> None:
        super().__init__()
        self.record, self.adapter, self.seen, self.calibration = record, adapter, seen, calibration

    def plain(self) -> dict[str, Any]:
        """As a checkpoint holds it."""
        adapter = self.adapter.plain if self.adapter else None
        found = {"record": asdict(self.record), "adapter": adapter, "seen": self.seen}
        return found | {"calibration": self.calibration and asdict(self.calibration)}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Adapted":
        """The reverse of `plain`."""
        adapter = Adapter(**saved["adapter"]) if saved["adapter"] else None
        errors = Calibration(**saved["calibration"]) if saved["calibration"] else None
        return cls(Adaptation(**saved["record"]), adapter, saved["seen"], errors)


class Features(nn.Module):
    """A network without its head."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Any) -> Tensor:
        return self.network.features(x)


def own_readers(network: Network) -> dict[str, nn.Module]:
    """What an adapter may read of the inputs through any network, beside its outputs."""
    found: dict[str, nn.Module] = {FEATURES: Features(network)}
    if isinstance(network.front, Front):
        found[INPUTS] = network.front
    return found


class Whole(nn.Module):
    """A stable network, an adapter and what that reads, as one module that can be exported."""

    def __init__(self, network: nn.Module, adapter: Adapter, readers: dict[str, nn.Module]) -> None:
        super().__init__()
        self.network, self.adapter = network, adapter
        self.readers = nn.ModuleDict({k: v for k, v in readers.items() if k in adapter.reads})

    def forward(self, x: Any) -> Tensor:
        outputs: Tensor = self.adapter(self.network(x), x, dict(self.readers.items()))
        return outputs
