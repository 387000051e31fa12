"""The relay, which connects roamcast to an MQTT broker, to Home Assistant and to a webhook."""
