"""The library's tools and schemas, which follow the server's rules."""

import json

import pydantic
import pytest
from chat_templates import TEMPLATES
from scripted_model import reciting, write_model
from server_process import ask
from test_chat import CITY, TOOLS

import hysparse


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("library"), TEMPLATES["hermes"])
    with hysparse.Engine(folder, device="cpu", threads=1) as engine:
        yield engine


def test_calls_come_in_the_form_that_a_history_takes(engine):
    output = engine.generate(ask("Hi"), tools=TOOLS, **reciting("calls"))
    called = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in output.tool_calls]
    assert (output.text, called) == ("I will look.", [("weather", {"city": "Lomé"}), ("clock", {})])
    history = [*ask("Hi"), {"role": "assistant", "content": output.text, "tool_calls": output.tool_calls}]
    history += [{"role": "tool", "tool_call_id": call["id"], "content": "fine"} for call in output.tool_calls]
    answer = engine.generate(history, tools=TOOLS, stop="2.", **reciting("thought"))
    assert (answer.reasoning, answer.text, answer.stop_string) == ("Let me see.", "It is 4", "2.")
    assert answer.reused[0].end == answer.usage.cached_tokens > output.usage.prompt_tokens - 3


def test_a_forced_call_and_a_schema_are_enforced(engine):
    class Answer(pydantic.BaseModel, extra="forbid"):
        ok: bool

    drawn = {"temperature": 1, "seed": 3, "think": False}
    forced = engine.generate(ask("Hi"), tools=TOOLS, tool_choice=TOOLS[0], **drawn)
    assert json.loads(forced.tool_calls[0]["function"]["arguments"])["city"] in ("Lomé", "Oslo")
    Answer.model_validate_json(engine.generate(ask("Hi"), response_schema=Answer, **drawn).text)
    assert json.loads(engine.generate("Text: ", response_schema=CITY, **drawn).text).keys() == {"city"}


def test_sampling_keywords_equal_a_sampling_and_override_it(engine):
    def drawn(**settings):
        return [token.id for token in engine.generate(ask("Hi"), max_tokens=4, **settings).tokens]

    assert drawn(temperature=1, seed=5) == drawn(sampling=hysparse.Sampling(temperature=1, seed=5)) != drawn()
    assert drawn(sampling=hysparse.Sampling(temperature=1), temperature=0) == drawn()
    with pytest.raises(TypeError, match="temprature"):
        drawn(temprature=1)


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [("text", {"tools": TOOLS}), (ask("Hi"), {"tools": [{"name": "f"}]}), (ask("Hi"), {"response_schema": "{}"})],
)
def test_bad_tools_and_schemas_raise_the_librarys_error(engine, prompt, settings):
    with pytest.raises(hysparse.Error):
        engine.generate(prompt, **settings)
