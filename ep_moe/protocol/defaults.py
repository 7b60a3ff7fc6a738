"""The sampling settings that a model's makers recommend."""

import json
from pathlib import Path
from typing import Any

from ep_moe.engine import SamplingParams
from ep_moe.hf.hub import model_file
from ep_moe.protocol.fields import sampling_of

_APPLIED = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
_REFUSED = "num_beams", "typical_p", "no_repeat_ngram_size"  # unless they ask for nothing


def model_defaults(name: str, revision: str | None = None) -> dict[str, Any]:
    """Those that its generation_config.json states, as keywords of `SamplingParams`."""
    path = None if Path(name).is_file() else model_file(name, "generation_config.json", revision)
    stated = {} if path is None else json.loads(path.read_bytes())
    fields = {key: stated[key] for key in (*_APPLIED, *_REFUSED) if stated.get(key) is not None}
    if stated.get("do_sample") is not None:
        fields["temperature"] = fields.get("temperature", 1.0) if stated["do_sample"] else 0.0
    keywords = sampling_of(fields, 1.0)
    SamplingParams(**keywords)  # it checks their values
    return keywords
