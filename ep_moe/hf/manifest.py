"""An export's manifest: the checksums of its files, against which every load checks the weights."""

import zlib
from pathlib import Path

from ep_moe._utils.files import check_format, read_json
from ep_moe.hf.files import checksum, open_tensors
from ep_moe.hf.hub import INDEX
from ep_moe.parallel.collectives import Group, all_gather_object, fail_together

MANIFEST = "ep_moe_export.json"
FORMAT, VERSION = "ep_moe export", 1


def file_checksum(path: Path) -> int:
    if path.suffix != ".safetensors":
        return zlib.crc32(path.read_bytes())
    with open_tensors(path) as file:
        return checksum({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118 (it is no dict)


def check_export(folder: Path, group: Group) -> None:
    """If `folder` holds an export, compare its weights with their checksums. The ranks share the reading."""
    with fail_together(group):
        known = read_manifest(folder)
        if not (folder / INDEX).is_file() or file_checksum(folder / INDEX) != known.get(INDEX):
            known = {}  # something else has since saved a model here
    shards = [name for name in known if name.endswith(".safetensors")]
    readers = [rank for rank, theirs in enumerate(all_gather_object(shards, group)) if theirs == shards]
    with fail_together(group):
        for name in shards[readers.index(0 if group is None else group.rank()) :: len(readers)]:
            if file_checksum(folder / name) != known[name]:
                raise ValueError(
                    f"'{folder / name}' has changed since its export: if that was meant, delete {MANIFEST} beside it"
                )


def read_manifest(folder: Path) -> dict[str, int]:
    """The checksums by file name. Empty if there is no usable manifest, and raises for one of a newer version."""
    try:
        content = read_json(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}
    except ValueError:
        return {}  # a damaged manifest must not stop the export that repairs the folder
    if content.get("format") != FORMAT:
        return {}
    check_format(folder / MANIFEST, content, FORMAT, VERSION)
    return {name: known for name, known in content.get("checksums", {}).items() if is_inside(name)}


def is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts
