import subprocess
import sys

import pytest

LOAD = """
import logging.config, sys
from ray.serve._private import logging_utils
from ray.serve.schema import LoggingConfig
from batchmill_workers.replica.deployment import keeping_serves_log

logging_utils.configure_component_logger(
    component_name="m", component_id="1", logging_config=LoggingConfig(logs_dir=sys.argv[1]),
    max_bytes=0, backup_count=0,
)
with keeping_serves_log():
    logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})
logging.getLogger("ray.serve").error("after the load")
"""


@pytest.mark.slow
def test_serve_still_has_its_log_file_after_a_load_has_configured_logging(tmp_path):
    subprocess.run([sys.executable, "-c", LOAD, tmp_path], check=True)
    (file,) = tmp_path.glob("*.log")
    assert "after the load" in file.read_text()
