"""Two clients of ONNX Runtime, with nothing changed but the provider. They have no network."""

import socket
from pathlib import Path

import numpy as np
import pytest
from sessions import PLUGINS, bridge, on_cpu, whole
from support import SAMPLED, models

from device_sdk import profiler

DEVICES = PLUGINS[:1] if SAMPLED else PLUGINS
LINES = ["Write a backend once", "Invoice 4821 is due in March"]


def test_the_network_is_out_of_reach():
    with pytest.raises(PermissionError, match="no network"):
        socket.getaddrinfo("localhost", 80)


@pytest.mark.parametrize("device", DEVICES)
def test_onnxruntime_genai_generates_the_cpus_text(device):
    import onnxruntime_genai as og

    def generated(provider):
        config = og.Config(str(models.smollm("int4")))
        if provider:
            config.append_provider(provider)
        model = og.Model(config)
        tokenizer = og.Tokenizer(model)
        generator = og.Generator(model, og.GeneratorParams(model))
        generator.append_tokens(tokenizer.encode("The days of the week are Monday, Tuesday,"))
        for _ in range(8):
            generator.generate_next_token()
        return tokenizer.decode(generator.get_sequence(0))

    with profiler.profile(device) as profile:
        text = generated(bridge.register(device))
    print(f"onnxruntime-genai on {device}: {text!r}")
    assert "Wednesday, Thursday, Friday" in text
    assert text == generated(None)
    attended = sum((x.kind, x.name) == ("launch", "grouped_attention") for x in profile.events)
    assert attended == 8 * 30  # in each layer


@pytest.mark.parametrize("device", DEVICES)
def test_rapidocr_reads_what_it_reads_on_the_cpu(device):
    import rapidocr
    from omegaconf import flag_override
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (480, 160), "white")
    ImageDraw.Draw(image).text((20, 20), "\n\n".join(LINES), "black", ImageFont.load_default(30))
    folder = Path(rapidocr.__file__).with_name("models")

    def read(session):
        ocr = rapidocr.RapidOCR()
        with flag_override(ocr.cfg, "allow_objects", True):
            for part in ("Det", "Cls", "Rec"):
                ocr.cfg[part].session = session(next(folder.glob(f"*_{part.lower()}_*.onnx")))
        return ocr(np.asarray(image))

    with profiler.profile(device) as profile:
        ours, theirs = read(lambda path: whole(path, device)), read(on_cpu)
    assert sum(x.kind == "launch" and "conv" in x.name for x in profile.events) > 100
    print(f"rapidocr on {device}: {ours.txts}, {ours.scores}; on the CPU {theirs.scores}")
    assert [*ours.txts] == [*theirs.txts] == LINES
    np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=1)
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-3)
