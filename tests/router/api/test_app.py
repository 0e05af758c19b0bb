import httpx
import openai
import pytest

from tests.support.http import running_api, sdk


def test_without_redis_the_api_is_healthy_but_not_ready(tmp_path):
    with running_api(f"unix://{tmp_path}/none") as base_url:
        health, ready = (httpx.get(base_url.replace("/v1", p)) for p in ("/health", "/ready"))
        assert (health.status_code, ready.status_code) == (200, 503)
        assert str(tmp_path) not in ready.text
        with pytest.raises(openai.InternalServerError, match="cannot reach Redis"):
            sdk(base_url).batches.list()


def test_models_and_mistaken_requests_answer_in_openais_shapes(api):
    assert [model.id for model in api.models.list()] == ["m", "alias"]
    assert api.models.retrieve("alias").id == "alias"
    with pytest.raises(openai.NotFoundError, match="no model 'org/other'"):
        api.models.retrieve("org/other")
    with pytest.raises(openai.NotFoundError, match="lists the routes"):
        api.images.generate(prompt="a mill")
    with pytest.raises(openai.BadRequestError, match="`limit`"):
        api.batches.list(limit=101)
