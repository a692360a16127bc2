"""Finds and opens the files of a checkpoint. Every error names the file that it is about."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

HUB_OPTIONS = (
    "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
)  # fmt: skip

# Where ModelOpt, AutoGPTQ and AutoAWQ keep a config that the model's own may lack.
_OTHER_CONFIGS = {
    "hf_quant_config.json": {},
    "quantize_config.json": {"quant_method": "gptq"},
    "quant_config.json": {"quant_method": "awq"},
}


class Checkpoint(Mapping[str, Any]):
    """Maps each tensor's key to safetensors' slice of it, which has read nothing yet.

    It is empty if the checkpoint is not in safetensors.
    """

    def __init__(self, name_or_folder: Any, hub_options: Mapping[str, Any], variant: Any) -> None:
        self._name, self._hub_options = str(name_or_folder), hub_options
        self._files: dict[str, Any] = {}  # by key
        self._paths: dict[str, str] = {}
        infix = f".{variant}" if variant else ""
        if path := self.find(SAFE_WEIGHTS_NAME.replace(".", f"{infix}.")):
            self._open(path)
        elif index := self.find(f"{SAFE_WEIGHTS_NAME}.index{infix}.json"):
            self._open_shards(index)

    def find(self, file_name: str) -> str | None:
        """Returns the path of one of its files, which may have to be downloaded, or None."""
        return cached_file(  # type: ignore[no-any-return]
            self._name, file_name, _raise_exceptions_for_missing_entries=False, **self._hub_options
        )

    def _open(self, path: str) -> None:
        try:
            file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}.") from None
        self._files |= dict.fromkeys(file.keys(), file)
        self._paths |= dict.fromkeys(file.keys(), path)

    def _open_shards(self, index: str) -> None:
        shards = _read_json(index).get("weight_map")
        if not (isinstance(shards, dict) and all(isinstance(x, str) for x in shards.values())):
            raise ValueError(f"{index} is damaged: it has no weight_map of keys and files.")
        for shard in sorted(set(shards.values())):
            if (path := self.find(shard)) is None:
                raise FileNotFoundError(f"{shard} is missing, though {index} lists it.")
            self._open(path)
        for key, shard in shards.items():
            if key not in self._files:
                raise ValueError(f"{self.find(shard)} has no {key}, though {index} says so.")

    def other_config(self) -> tuple[str, dict[str, Any]] | None:
        """Returns the path and the contents of a quantization config in a file of its own."""
        for file_name, implied in _OTHER_CONFIGS.items():
            if path := self.find(file_name):
                return path, implied | _read_json(path)
        return None

    def path_of(self, key: str) -> str:
        return self._paths[key]

    def read(self, key: str) -> Any:
        """Returns a whole tensor, on the host."""
        return self._files[key].get_tensor(key)

    def __getitem__(self, key: str) -> Any:
        return self._files[key].get_slice(key)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _read_json(path: str) -> dict[str, Any]:
    try:
        contents = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}.") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} is damaged: it holds no JSON object.")
    return contents
