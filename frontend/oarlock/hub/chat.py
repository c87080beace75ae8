"""Words a prompt as a chat model expects it, by the template that its artifact carries."""

from __future__ import annotations

import datetime
import json
import re
from typing import Any, NoReturn

from oarlock.files.assets import CHAT_TEMPLATE, TOKENIZER_CONFIG, Assets
from oarlock.refusals.causes import first_line
from oarlock.refusals.extras import require_torch_extra
from oarlock_runtime import Error

# These mark the model's own words for training, and add none.
_TRAINING_TAGS = {"generation": "if true", "endgeneration": "endif"}


def find_chat_template(assets: Assets) -> str | None:
    data = assets.files.get(CHAT_TEMPLATE)
    return data.decode(errors="replace") if data else None


def apply_chat_template(template: str, assets: Assets, system: str | None, user: str) -> str:
    """Uses Jinja alone, which loads far sooner than transformers. Templates run in a sandbox."""
    require_torch_extra("a chat template", "jinja2")
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    turns = {"system": system, "user": user}
    settings = assets.settings(TOKENIZER_CONFIG).items()
    try:
        return environment.from_string(_without_training_tags(template)).render(
            messages=[
                {"role": r, "content": text} for r, text in turns.items() if text is not None
            ],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_refuse,
            strftime_now=datetime.datetime.now().strftime,
            **{key: text for key, text in settings if key.endswith("_token") and type(text) is str},
        )
    except Exception as error:  # A template can raise anything.
        raise Error(
            f"the model's chat template failed: {first_line(error)}\n"
            "Pass --raw to give the model the prompt as it is."
        ) from error


def _without_training_tags(template: str) -> str:
    pattern = r"(\{%[-+]?\s*)(generation|endgeneration)\b"
    return re.sub(pattern, lambda tag: tag[1] + _TRAINING_TAGS[tag[2]], template)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
