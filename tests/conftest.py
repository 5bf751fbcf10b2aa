import os

from hypothesis import HealthCheck, settings

# Servers and process groups in tests stay on loopback, and nothing looks for cloud credentials.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    # The models that the developer has catalogued stay out of the tests.
    CKPTTOOL_CATALOGUE=os.path.join(os.devnull, "catalogue.zip"),
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",
    TORCHDYNAMO_DISABLE="1",
    KERAS_BACKEND="torch",
    HF_HUB_DISABLE_TELEMETRY="1",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
