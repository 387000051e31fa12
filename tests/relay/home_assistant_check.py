"""Run where Home Assistant is installed: checks a device with its schemas, and prints its values.

Home Assistant pins its libraries, so it cannot share an environment with roamcast.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
from importlib.resources import files


def install_what_mqtt_imports():
    needed = []
    for name in "mqtt", "hassio", "backup", "http", "file_upload":
        manifest = files("homeassistant") / "components" / name / "manifest.json"
        needed += json.loads(manifest.read_text()).get("requirements", [])
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *needed], check=True)


async def check(topic, device, state, automation):
    from homeassistant.components.automation.config import PLATFORM_SCHEMA
    from homeassistant.components.mqtt import discovery, sensor, trigger
    from homeassistant.core import HomeAssistant
    from homeassistant.util.yaml import parse_yaml

    hass, values = HomeAssistant(tempfile.mkdtemp()), {}
    assert discovery.TOPIC_MATCHER.fullmatch(topic.removeprefix("homeassistant/"))
    discovery.DEVICE_DISCOVERY_SCHEMA(config := json.loads(device))
    for component in config["components"].values():
        discovery._merge_common_device_options(component, config)
        valid = sensor.DISCOVERY_SCHEMA(component | {"device": config["device"]})
        assert set(component) - set(valid) <= {"platform"}, "an option was dropped as unknown"
        template = valid["value_template"]
        template.hass = hass
        values[valid["name"]] = template.async_render_with_possible_json_value(state)
    for each in PLATFORM_SCHEMA(parse_yaml(automation))["triggers"]:
        trigger.TRIGGER_SCHEMA(each)
    return values


if __name__ == "__main__":
    given = json.load(sys.stdin)
    install_what_mqtt_imports()
    print(json.dumps(asyncio.run(check(**given))))
