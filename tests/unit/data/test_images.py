"""From a row's images to its prompt. The model has no weights, and each image takes as many tokens as it is wide."""

import base64
import functools
import http.server
import io
import json
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kit
from kit.commands.preflight import prepare
from kit.planning.planner import make_plan
from kit.rendering import image_files
from kit.support.gpu import GPUS
from tests.integration.test_task_pages import DOCS, example
from tests.support import tiny
from tests.support.families import picture

TEMPLATE = tiny.CHATML.replace("+ m['content'] +", "}}{{ shown(m['content']) }}{{")
TEMPLATE = (
    "{% macro shown(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content %}"
    "{{ part['text'] or '[picture]' }}{% endfor %}{% endif %}{% endmacro %}" + TEMPLATE
)
NO_SYSTEM = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE


@pytest.fixture
def see(look, tmp_path, monkeypatch):
    monkeypatch.setattr("kit.rendering.vision._extra_tokens", lambda source, prompt, size: size[0])
    model = tiny.weightless(tmp_path / "sighted", vision_config={"patch_size": 8})
    tiny.tokenizer(model, TEMPLATE)
    settings = {"model.name": model, "grpo.max_prompt_tokens": 2000}

    def preview(source, changes=None, **fields):
        return look(source, [lambda completion: 0], settings | (changes or {}), **fields)

    return preview


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def files(preview):
    return [[image["file"] for turn in row["prompt"] for image in turn.get("images", [])] for row in preview.rows]


def pixels(preview):
    return image_files.load(files(preview)[0][0])


def asking(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def test_every_way_of_giving_an_image_makes_the_same_prompt(see):
    Path("data/img").mkdir(parents=True)
    picture(0).save("data/img/é 1.png")
    png, path = encoded(picture(0)), str(Path("data/img/é 1.png").resolve())
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    rows = [
        *({"prompt": "What?", "image": each} for each in (picture(0), png, path, Path(path), url, {"bytes": png})),
        {"prompt": "What?", "images": [{"bytes": None, "path": path}]},
        *({"prompt": "What?", "image": each} for each in (np.array(picture(0)), url.partition(",")[2])),
        {"prompt": asking({"type": "image", "image": png}, "What?"), "image": png},
        {"prompt": "<image>\nWhat?", "Image": path},
        {"prompt": asking({"type": "image"}, "What?"), "images": [png]},
        {"prompt": asking({"type": "image", "image": picture(0)}, "What?")},
        {"messages": asking({"type": "image_url", "image_url": {"url": url}}, "What?")},
    ]
    Path("data/a.csv").write_text("prompt,images\nWhat?,\"['img\\é 1.png']\"\n")
    sources = [
        *([row] for row in rows),
        "data/a.csv",
        tiny.data_file([{"prompt": "What?", "image": "img/é 1.png"}], "data/a.jsonl"),
    ]
    first, *others = (see(source).rows for source in sources)
    assert "user\n[picture]What?<" in first[0]["rendered"] and others == [first] * len(others)


def test_images_keep_their_places_in_the_text(see):
    row = {"prompt": "Is <image> bigger than <image>?", "images": [picture(0), picture(1)]}
    preview = see([row], {"model.chat_template": NO_SYSTEM}, system="Look.", template="Q: {prompt}")
    assert "Look.\n\nQ: Is [picture] bigger than [picture]?" in preview.rows[0]["rendered"]
    assert [image_files.load(name).tobytes() for name in files(preview)[0]] == [picture(i).tobytes() for i in (0, 1)]


def test_the_same_text_with_another_image_is_another_prompt(see):
    preview = see([{"prompt": "What?", "image": picture(i % 10)} for i in range(20)], held_out=3)
    assert preview.counts == {"train": 14, "held_out": 3}


def test_an_images_tokens_count_towards_the_limit(see):
    rows = [{"prompt": "What?", "image": picture(0, (width, 16))} for width in (20, 30, 90)]
    preview = see(rows, {"grpo.max_prompt_tokens": 100})
    assert preview.rows[1]["tokens"] - preview.rows[0]["tokens"] == 10 and preview.dropped == {"prompt too long": 1}


def test_an_image_is_turned_scaled_and_put_on_white(see):
    def seen(content, **fields):
        return pixels(see([{"prompt": "What?", "image": content}], **fields))

    exif = Image.Exif()
    exif[0x0112] = 6
    assert seen(encoded(picture(0), exif=exif)).tobytes() == picture(0).rotate(-90, expand=True).tobytes()
    assert seen(picture(0, (200, 100)), max_image_side=50).size == (50, 25)
    assert seen(encoded(Image.new("RGBA", (20, 20)))).getpixel((0, 0)) == (255, 255, 255)
    assert seen(encoded(Image.new("I;16", (20, 20), 2**15))).getpixel((0, 0)) == (128, 128, 128)


def test_a_bad_image_drops_its_row_and_is_counted(see):
    png = encoded(picture(0))
    bad = ["none.png", "x" * 5000, png[:200], b"%!PS", encoded(Image.new("1", (9000, 9000))), "https://localhost/a.png"]
    rows = [{"prompt": "What?", "image": each} for each in [png, None, *bad]]
    preview = see([*rows, {"prompt": "<image><image>", "image": png}, {"prompt": "What?", "image": [png] * 17}])
    assert [len(names) for names in files(preview)] == [1, 0]
    assert sorted(preview.dropped.values()) == [1, 1, 1, 1, 2, 2]
    assert all(any(reason in warning for warning in preview.warnings) for reason in preview.dropped)


def test_a_datasets_image_that_is_corrupt_costs_only_its_row(see):
    import datasets

    cells = [{"bytes": content, "path": None} for content in (encoded(picture(0)), b"no image")]
    dataset = datasets.Dataset.from_dict({"question": ["What?"] * 2, "photo": cells})
    dataset = dataset.cast_column("photo", datasets.Image())
    dataset.save_to_disk("saved")
    dataset.to_parquet("rows.parquet")
    for source in (dataset, "saved", "rows.parquet"):
        preview = see(source, image="photo")
        assert preview.dropped == {image_files.CORRUPT: 1} and pixels(preview).tobytes() == picture(0).tobytes()


@pytest.mark.parametrize(
    "metadata", ["file_name,question\n0.png,What?\n", '{"file_name": "0.png", "question": "What?"}']
)
def test_an_image_folder_has_its_images(see, metadata):
    Path("folder/train").mkdir(parents=True)
    picture(0).save("folder/train/0.png")
    Path(f"folder/train/metadata.{'jsonl' if metadata[0] == '{' else 'csv'}").write_text(metadata)
    assert pixels(see("folder")).tobytes() == picture(0).tobytes()


def test_an_image_needs_a_question_from_its_row_or_from_the_recipe(see):
    rows = [{"prompt": "What?", "image": picture(0)}, {"prompt": "", "image": picture(1)}]
    assert see(rows).dropped == {"empty prompt": 1}
    assert "[picture]Name it." in see([{"image": picture(0)}], template="Name it.").rows[0]["rendered"]
    assert "user\n[picture]<" in see([{"image": picture(0)}], system="Name it.").rows[0]["rendered"]


def test_images_may_begin_in_a_late_row(see):
    rows = [{"prompt": f"What is {i}?"} for i in range(30)] + [{"prompt": "What?", "image": picture(0)}]
    preview = see(rows)
    assert files(preview)[-1] and not preview.warnings


def test_a_url_is_fetched_only_when_the_recipe_asks_and_only_once(see, tmp_path):
    picture(0).save("a.png")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [{"prompt": "What?", "image": f"http://127.0.0.1:{server.server_port}/a.png"}]
        with pytest.raises(kit.KitError, match="fetch_images=true"):
            see(rows)
        assert not asked
        assert files(see(rows, fetch_images=True)) == files(see(rows, fetch_images=True)) and asked == ["/a.png"]
        server.shutdown()


def test_a_model_that_cannot_see_says_so(look, see):
    rows = [{"prompt": "What?", "answer": "1", "image": picture(0)}]
    assert any("need a vision model" in warning for warning in look(rows).warnings)
    with pytest.raises(kit.KitError, match="cannot see"):
        look(rows, image="image")
    assert files(see(rows, image=False)) == [[]]


def test_the_processors_template_comes_before_the_tokenizers(see, tmp_path):
    tiny.tokenizer(tmp_path / "sighted")
    (tmp_path / "sighted/chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert "[picture]" in see([{"prompt": "What?", "image": picture(0)}]).rows[0]["rendered"]


def test_the_docs_recipe_passes_the_check(see, tmp_path):
    Path("task.py").write_text(example(DOCS / "tasks/images.md"))
    assert not kit.check(kit.load_recipe("task.py", {"model.name": str(tmp_path / "sighted")}), model=False).findings


def test_mathvistas_rows_fit_their_recipe(see):
    row = {"question": "How many?", "image": "images/1.jpg", "decoded_image": picture(0), "precision": 1.0}
    rows = [row | {"answer_type": kind, "answer": "1.5"} for kind in ("float", "text")]
    (shown,) = see(rows, map=kit.load_recipe("qwen-vl-math").data.map).rows
    assert "[picture]How many? Give 1 decimal places." in shown["rendered"] and shown["answer"] == "1.5"


@pytest.mark.parametrize(("count", "sampler"), [(1, "vllm"), (2, "transformers")])
def test_several_images_go_without_vllm(see, recipe, tmp_path, monkeypatch, count, sampler):
    monkeypatch.setattr("kit.backends.unsloth_gpu.UnslothVllm.why_not", lambda *_: None)
    changes = {"model.name": tmp_path / "sighted", "grpo.max_prompt_tokens": 2000, "rewards": [lambda completion: 0]}
    rows = [{"prompt": "Which?", "images": [picture(i) for i in range(count)]}]
    plan = prepare(make_plan(recipe.replace(changes, data=kit.Data(rows, held_out=0)), GPUS["4090"])).plan
    assert (plan.sampler, bool(plan.why_not_vllm)) == (sampler, count > 1)
