"""The server on a trained model, with the openai client and lm-evaluation-harness."""

import json
import re

import pytest

from tests.cli.commands import ROOT
from tests.server.serving import Server
from tests.tiny_models import GRANITE

pytest.importorskip("ep_moe.server.frontend", exc_type=ModuleNotFoundError)
pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

GUIDE = ROOT / "docs/guides/serve.md"
QUESTIONS = [  # the last two have wrong answers, so that no score is simply 1
    ("What is the capital of France?", ["Paris", "Rome"]),
    ("How many legs has a spider?", ["8", "a hundred"]),
    ("What is the capital of Japan?", ["Tokyo", "Zürich"]),
    ("Which planet is the largest?", ["Mars", "Jupiter"]),
    ("What is 2 + 2?", ["5", "4"]),
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "likelihood": {"output_type": "loglikelihood", "doc_to_target": " {{choices[0]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
    },
}


def serving(logs):
    """With the response template that the guide prints."""
    (logs / "granite.json").write_text(re.search(r"```json\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1])
    options = "--dtype", "float32", "--cache-tokens", 4096, "--response-template", logs / "granite.json"
    return Server(logs, 1, GRANITE, *options)


def test_the_openai_client(tmp_path):
    openai, pydantic = pytest.importorskip("openai"), pytest.importorskip("pydantic")
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": city}
    tools, common = [{"type": "function", "function": function}], {"model": GRANITE, "temperature": 0, "max_tokens": 40}

    class Capital(pydantic.BaseModel):
        city: str

    with serving(tmp_path) as server, openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client:
        chat = client.chat.completions
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = chat.create(messages=messages, stream=True, **common)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert (
            chat.parse(messages=messages, response_format=Capital, **common).choices[0].message.parsed.city == "Paris"
        )

        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        (choice,) = chat.create(messages=messages, tools=tools, **common).choices
        assert choice.finish_reason == "tool_calls", choice
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
        with pytest.raises(openai.BadRequestError, match="leaves out tool call 1"):  # as Granite's template does
            chat.create(messages=messages, tools=tools, **common)


def test_the_harness_scores_as_with_transformers(tmp_path, device):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    lines = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS]
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    data = {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    text = "Question: What is the capital of Italy?\nAnswer: Rome\nQuestion: {{question}}\nAnswer:"
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": text}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))

    def evaluate(backend, arguments, **options):
        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        options |= {"tasks": list(TASKS), "task_manager": tasks, "batch_size": 5, "bootstrap_iters": 0}
        return lm_eval.simple_evaluate(backend, arguments, **options)

    with serving(tmp_path) as server:
        arguments = {"model": GRANITE, "base_url": f"{server.url}/completions", "tokenizer_backend": "huggingface"}
        ours = evaluate("local-completions", arguments)
    theirs = evaluate("hf", {"pretrained": GRANITE, "dtype": "float32"}, device=device.type)
    for name in TASKS:
        scores = [{key: x for key, x in run["results"][name].items() if isinstance(x, float)} for run in (ours, theirs)]
        print(name, *scores, sep="\n")
        assert scores[0] and scores[0] == pytest.approx(scores[1], rel=1e-4)
        for own, expected in zip(ours["samples"][name], theirs["samples"][name], strict=True):
            for found, wanted in zip(own["filtered_resps"], expected["filtered_resps"], strict=True):
                assert found == (wanted if name == "generation" else pytest.approx(wanted, abs=1e-3))
    assert 0 < ours["results"]["generation"]["exact_match,none"] < 1
    assert 0 < ours["results"]["likelihood"]["acc,none"] < 1
