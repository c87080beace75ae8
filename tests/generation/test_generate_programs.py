"""`oarlock generate`, and the example in C."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import transformers
from continuations import expected_tokens

import oarlock_runtime
from oarlock.cli.main import main

TEXT = "Åre, 櫂 and oar"


@pytest.fixture
def generate(llama, capfd):
    def run(*options):
        capfd.readouterr()
        status = main(["generate", str(llama.path), *map(str, options)])
        return status, *capfd.readouterr()

    return run


@pytest.fixture(scope="module")
def tokenizer(llama):
    return transformers.AutoTokenizer.from_pretrained(llama.folder)


def continuation(llama, tokenizer, prompt, count):
    tokens = expected_tokens(llama.reference, np.array([prompt]), None, count)[0, len(prompt) :]
    return tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)


def test_a_raw_prompt_is_printed_and_continued(generate, llama, tokenizer):
    status, out, err = generate("--prompt", TEXT, "--raw")
    prompt = tokenizer.encode(TEXT)
    text, count = continuation(llama, tokenizer, prompt, 128)
    assert (status, out) == (0, f"{TEXT}{text}\n")
    speed = r"\d+\.\d tokens/s"
    assert re.fullmatch(
        f"prompt: {len(prompt)} tokens, {speed}; new: {count} tokens, {speed}\n", err
    )


def test_a_chat_goes_through_its_template(generate, llama, tokenizer):
    chat = [{"role": "system", "content": "Row."}, {"role": "user", "content": TEXT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    status, out, err = generate("--prompt", TEXT, "--system", "Row.", "--max-new-tokens", 40)
    assert (status, out) == (0, continuation(llama, tokenizer, prompt, 40)[0] + "\n")
    assert err.startswith(f"prompt: {len(prompt)} tokens")


def test_sampling_is_that_of_python(generate, llama, tokenizer):
    options = {"temperature": 1.5, "top_k": 150, "top_p": 0.9, "seed": 3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    _, out, _ = generate("--prompt", TEXT, "--raw", *flags)
    tokens = llama.model.generate(np.array([tokenizer.encode(TEXT)]), 128, **options)[0]
    assert out == tokenizer.decode(tokens, skip_special_tokens=True) + "\n"


def test_by_default_it_stops_at_the_maximum_length(generate):
    status, _, err = generate("--prompt", "a" * 897, "--raw")
    assert status == 0 and "new: 2 tokens" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt", "a" * 900, "--raw"], "the prompt does not fit: it has 901 tokens"),
        (["--prompt", "a", "--max-new-tokens", 900], "do not fit in the maximum length, 900"),
        (["--prompt", "no"], "chat template failed: that is rude"),
        (["--prompt", "a", "--raw", "--system", "b"], "--system needs a chat template"),
        (["--prompt", "\udcff"], "--prompt is not valid UTF-8"),
        (["--prompt", "a", "--top-p", 2], "top_p must be above 0 and at most 1"),
    ],
)
def test_refusals(generate, options, message):
    status, out, err = generate(*options)
    assert (status, out) == (1, "") and message in err


def test_the_example_in_c(llama, tmp_path):
    prefix, program = Path(oarlock_runtime.get_prefix()), tmp_path / "generate"
    source = Path(__file__).parents[2] / "examples/c/generate.c"
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-loarlock"]
    subprocess.run(["cc", "-Wall", "-Werror", source, *flags, "-o", program], check=True)
    printed = subprocess.run(
        [program, llama.path, "5", "9"], check=True, capture_output=True
    ).stdout
    expected = expected_tokens(llama.reference, np.array([[5, 9]]), None, 16)
    assert list(map(int, printed.split())) == expected[0, 2:].tolist()
