import pytest

from batchmill.protocol.errors import Refusal
from batchmill.protocol.requests.request import parse_request
from tests.support.models import AT, RED, picture, shown


@pytest.mark.parametrize(
    "url",
    ["http://127.0.0.1:1/a.png", "file:///a.png", "a.png", "", "data:image/png,a", "x:;base64,AA"],
)
def test_any_url_but_a_data_url_is_refused_at_submit(url):
    for given in (url, {"url": url}):
        with pytest.raises(Refusal, match="never fetched") as caught:
            parse_request({"messages": shown({"type": "image_url", "image_url": given})})
        assert (caught.value.param, caught.value.code) == (AT, "invalid_image_url")


@pytest.mark.parametrize(
    ("messages", "says"),
    [
        (shown({"type": "image_url"}), "has no `image_url`"),
        (shown({"type": "input_audio"}), "`input_audio` are not supported"),
        (shown(picture(RED, detail="sharp")), "detail"),
        (shown(picture(RED), role="system"), "only user and tool"),
    ],
)
def test_a_malformed_part_is_refused_at_submit(messages, says):
    with pytest.raises(Refusal, match=says):
        parse_request({"messages": messages})
