from tests.router.api.conftest import api, base_url, served, url  # noqa: F401
