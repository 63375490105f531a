"""A YAML file as plain data that remembers its lines.

Scalars stay text, as they were typed. YAML's own guesses would turn the model `no` into False, the
argument `1.10` into 1.1 and the address `1:30` into 90.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kvcached.errors import SettingError

Place = tuple[str | int, ...]
MAX_VALUES = 100_000
MAX_DEPTH = 16


@dataclass
class Document:
    source: str
    data: Any = None
    lines: dict[Place, int] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Document":
        document = cls(str(path))
        try:
            root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        except OSError as error:
            raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            begun = error.context_mark
            context = f", {error.context} from line {begun.line + 1}" if begun else ""
            raise SettingError(
                f"{path}:{line}: not YAML: {error.problem}{context}. Look here and just above for "
                "a tab, a no-break space, uneven indentation or a missing colon."
            ) from None
        except (yaml.YAMLError, RecursionError) as error:
            reason = str(error).splitlines()[0]
            raise SettingError(f"{path} is not YAML in UTF-8: {reason}.") from None
        document.data = None if root is None else document._plain(root, ())
        return document

    def describe(self, place: Place, problem: str) -> str:
        """`file:line: key: problem`, at the nearest enclosing key that is in the file."""
        known = (place[:length] for length in range(len(place), 0, -1))
        line = next((f":{self.lines[each]}" for each in known if each in self.lines), "")
        key = ".".join(str(part) if str(part).isprintable() else repr(part) for part in place)
        return ": ".join(filter(None, (f"{self.source}{line}", key, problem)))

    def _plain(self, node: yaml.Node, place: Place) -> Any:
        if len(self.lines) > MAX_VALUES or len(place) > MAX_DEPTH:
            raise SettingError(self.describe(place[:2], "too large, or an alias contains itself."))
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.lines[*place, index] = item.start_mark.line + 1
            return [self._plain(item, (*place, index)) for index, item in enumerate(node.value)]
        return None if node.tag == "tag:yaml.org,2002:null" else node.value

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise SettingError(f"{self.source}:{line}: a key must be plain text.")
            here = (*place, key.value)
            earlier, self.lines[here] = self.lines.get(here), line
            if key.value in own:
                problem = f"this key is on line {earlier} already. Remove one of the two."
                raise SettingError(self.describe(here, problem))
            plain = self._plain(value, here)
            if key.tag != "tag:yaml.org,2002:merge":
                own[key.value] = plain
                continue
            for part in plain if isinstance(plain, list) else [plain]:
                if not isinstance(part, dict):
                    raise SettingError(self.describe(here, "only a mapping can be merged."))
                merged = part | merged
        return merged | own
