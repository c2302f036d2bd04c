"""Images as users hand them over, and as a viewer would show them."""

import base64

import numpy as np
import pytest
from PIL import Image

from tests.pictures import file_of, noise
from tests.support import bits
from tprank import InvalidRequest
from tprank.client import images
from tprank.protocol import pixels

SHORT = {"max_tokens": 3, "logprobs": 0}


@pytest.fixture
def client(vision_server):
    with vision_server.client() as client:
        yield client


def test_every_form_of_an_image_gives_one_answer_and_is_encoded_once(client, tmp_path):
    image = noise(77)
    (tmp_path / "a b.png").write_bytes(file := file_of(image))
    url = "data:image/png;base64," + base64.b64encode(file).decode()
    forms = [
        image,
        np.asarray(image),
        file,
        file_of(image, "BMP"),
        tmp_path / "a b.png",
        str(tmp_path / "a b.png"),
        url,
    ]
    before = client.stats()["tiles_encoded"]
    answers = client.generate([("What?", form) for form in forms], **SHORT)
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    answers += [
        client.chat([{"role": "user", "content": parts}], **SHORT),
        client.generate("What?", images=file, **SHORT),
    ]
    assert [bits(answer) for answer in answers] == [bits(answers[0])] * 9
    assert client.stats()["tiles_encoded"] == before + 1
    assert bits(client.generate(("What?", noise(78)), **SHORT)) != bits(answers[0])


def test_a_stream_of_two_images_is_its_whole_answer(client):
    prompt = ("Which?", [noise(1), noise(2)])
    assert [t for chunk in client.stream(prompt, **SHORT) for t in chunk.token_ids] == client.generate(
        prompt, **SHORT
    ).token_ids


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ("https://example.invalid/a.png", "fetches no URL"),
        ("absent.png", "can't read"),
        (5, "not int"),
        (b"GIF", "not an image"),
    ],
)
def test_a_bad_image_fails_alone(client, image, words):
    good, bad = client.generate([("a", noise(0)), ("a", image)], return_exceptions=True, **SHORT)
    assert good.token_ids
    assert isinstance(bad, InvalidRequest)
    assert words in str(bad)


def test_a_text_model_refuses_images(tiny_server):
    with tiny_server.client() as client, pytest.raises(InvalidRequest, match="takes only text"):
        client.generate(("a", noise(0)))


@pytest.mark.parametrize(
    ("mode", "value", "kind", "seen"),
    [
        ("L", 100, "PNG", (100, 100, 100)),
        ("I;16", 25700, "PNG", (100, 100, 100)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "WEBP", (255, 127, 127)),
        ("LA", (0, 255), "PNG", (0, 0, 0)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
    ],
)
def test_every_mode_becomes_what_a_white_page_shows(mode, value, kind, seen):
    image = Image.new(mode, (8, 8), value)
    for file in (file_of(image, kind, lossless=True), images.read(image)):
        assert pixels.decode(file).getpixel((4, 4)) == seen


def test_a_photo_is_turned_upright_once(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(0).rotate(90, expand=True).save(path := tmp_path / "photo.png", exif=exif)
    with Image.open(path) as opened:
        assert [pixels.decode(images.read(given)).tobytes() for given in (path, opened)] == [noise(0).tobytes()] * 2


@pytest.mark.parametrize(("size", "words"), [((9000, 9000), "the limit is 67,108,864"), ((500, 2), "200 times")])
def test_huge_images_and_slivers_are_refused(size, words):
    with pytest.raises(ValueError, match=words):
        pixels.decode(file_of(Image.new("1", size)))
