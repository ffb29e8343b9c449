"""Validates `[spark]` properties under spark-submit, which has already started the driver."""

import logging
import re
import shlex

from spark_cf.errors import InputError

logger = logging.getLogger("spark_cf")

# spark-submit applies these properties before Python starts.
_LAUNCH_PROPERTY_PATTERN = re.compile(
    r"spark\.(master|submit\..*|jars(\..*)?|pyspark(\.driver)?\.python|kerberos\.(keytab|principal)"
    r"|driver\.((min)?[mM]emory.*|cores|(extra|default)(ClassPath|JavaOptions|LibraryPath)"
    r"|userClassPathFirst|supervise))"
)
# In cluster deploy mode, it also applies these.
_CLUSTER_LAUNCH_PROPERTY_PATTERN = re.compile(
    r"spark\.(files|archives|yarn\..*|driver\.resource\..*|kubernetes\.(namespace|context|driver.*"
    r"|container\..*|authenticate\.(driver|submission)\..*|file\.upload\.path|submission\..*))"
)


def validate_submit_properties(
    config_properties: dict[str, str], submitted_properties: dict[str, str]
) -> None:
    """Reject the `config_properties` that can no longer take effect, and warn of overridden ones.

    Raises:
        InputError: If a launch-time property differs from `submitted_properties`.
    """
    # On Kubernetes, the driver's pod runs spark-submit again in client mode.
    is_cluster_mode = (
        submitted_properties.get("spark.submit.deployMode") == "cluster"
        or "spark.kubernetes.submitInDriver" in submitted_properties
    )
    differing_properties = {
        key: value
        for key, value in config_properties.items()
        if submitted_properties.get(key) != value
    }
    launch_keys = [key for key in differing_properties if _is_launch_property(key, is_cluster_mode)]
    if launch_keys:
        assignments = (shlex.quote(f"{key}={differing_properties[key]}") for key in launch_keys)
        flags = " ".join(f"--conf {assignment}" for assignment in assignments)
        raise InputError(
            f"{' and '.join(launch_keys)} cannot take effect from [spark], because spark-submit "
            f"has already started the driver. Pass it to spark-submit instead: {flags}"
        )
    for key in differing_properties.keys() & submitted_properties.keys():
        logger.warning("spark-submit's %s overrides the value in [spark].", key)


def _is_launch_property(key: str, is_cluster_mode: bool) -> bool:
    if _LAUNCH_PROPERTY_PATTERN.fullmatch(key):
        return True
    return is_cluster_mode and bool(_CLUSTER_LAUNCH_PROPERTY_PATTERN.fullmatch(key))
