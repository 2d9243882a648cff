"""What `patch` returns."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What `patch` did. Printed, it has a line for each class of module.

    Attributes:
        swapped: by a module's name, the ops that it now runs on. A transformers model's attention, loss and fused
            inference step are listed as if they were its children `<attention>`, `<loss>` and `<step>`.
        left: by a module's name, why it is as it was. A module that only holds others is not listed.
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    _kinds: dict[str, str] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        lines, width = [], max(map(len, self._kinds.values()), default=0)
        for title, entries in (("swapped", self.swapped), ("left", self.left)):
            counts = Counter((self._kinds[name], text) for name, text in entries.items())
            lines.append(f"{title}:" if counts else f"{title}: nothing")
            lines += [f"{count:6} {kind:{width}}  {text}" for (kind, text), count in counts.items()]
        return "\n".join(lines)

    def _note(self, name: str, kind: str, ops: str, obstacle: str | None) -> None:
        self._kinds[name] = kind
        (self.left if obstacle else self.swapped)[name] = obstacle or ops
