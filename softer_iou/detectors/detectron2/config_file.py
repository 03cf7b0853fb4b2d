"""Finding and reading a config file, ours or a stock Detectron2 one, without running code from it."""

from pathlib import Path
from typing import Any

from softer_iou.errors import UserError
from softer_iou.files import load_yaml
from softer_iou.training.run_folder import CONFIG, flatten

SHIPPED = Path(__file__).parents[2] / "configs"

# The one Python tag in Detectron2's own configs, and the numbers that it stands for.
_RETINANET_TAG = (
    b'!!python/object/apply:eval ["[[x, x * 2**(1.0/3), x * 2**(2.0/3) ] for x in [32, 64, 128, 256, 512 ]]"]'
)
_RETINANET_SIZES = [[size * 2 ** (third / 3) for third in range(3)] for size in (32, 64, 128, 256, 512)]
_MOST_FILES = 100  # that one config may inherit from


def find_config(name: str | Path) -> Path:
    """A config file, a run folder's config, or a shipped config by name."""
    path = Path(name)
    shipped = SHIPPED / f"{path.name.removesuffix('.yaml')}.yaml"
    for candidate in (path, path / CONFIG, *([shipped] if str(path.parent) in (".", "configs") else [])):
        if candidate.is_file():
            return candidate
    names = ", ".join(
        sorted(p.stem for p in SHIPPED.glob("*.yaml") if not p.stem.startswith(("base", "freeze")))
    )
    raise UserError(f"no config at {name}; give a YAML file, a run folder or one of: {names}")


def read_settings(path: Path) -> dict[str, Any]:
    """A file's settings by dotted key, over those of the files that it names as `_BASE_`."""
    settings: dict[str, Any] = {}
    pending: list[tuple[Path, ...]] = [(path,)]  # each file after those that inherit from it
    for _ in range(_MOST_FILES):
        *heirs, file = pending.pop()
        if file.resolve() in map(Path.resolve, heirs):
            raise UserError(f"_BASE_ goes round in a cycle: {' -> '.join(map(str, [*heirs, file]))}")
        if heirs and not file.is_file():
            raise UserError(f"{heirs[-1]} has the _BASE_ {file}, and there is no such file")
        own = _parse(file)
        bases = own.pop("_BASE_", None) or []
        settings = own | settings
        for base in bases if isinstance(bases, list) else [bases]:
            pending.append((*heirs, file, file.parent / Path(str(base)).expanduser()))
        if not pending:
            return settings
    raise UserError(f"{path} inherits from more than {_MOST_FILES} files through _BASE_")


def _parse(path: Path) -> dict[str, Any]:
    content = path.read_bytes().replace(_RETINANET_TAG, str(_RETINANET_SIZES).encode())
    if path.suffix == ".py" or b"_target_:" in content:
        raise UserError(
            f"{path} is a LazyConfig, which is Python code and is never run. Give a YAML config with a MODEL "
            "section; docs/your-checkpoint.md shows how to put our heads into a LazyConfig"
        )
    try:
        tree = load_yaml(content, "it")
    except UserError as error:
        if "yaml.org,2002:python/" in str(error):
            raise UserError(
                f"{path} has a Python tag, which is never run; write its plain value: {error}"
            ) from None
        raise UserError(f"{path} is not a UTF-8 YAML config: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} is not a UTF-8 YAML config: it holds no settings")
    return dict(flatten(tree))
