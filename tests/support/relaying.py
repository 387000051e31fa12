"""A real Mosquitto, a client of it, and a webhook's receiver, each of which can be killed."""

import getpass
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import orjson
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from standardwebhooks import Webhook

from tests.support.servers import free_port, listens, wait_until

SECRET = "whsec_" + "c2VjcmV0" * 4


class Mosquitto:
    """A broker that saves each change, as the manual advises."""

    def __init__(self, folder, *settings):
        self.port, self._file = free_port(), folder / "mosquitto.conf"
        self.url = f"mqtt://127.0.0.1:{self.port}"
        lines = [
            f"user {getpass.getuser()}",
            f"listener {self.port} 127.0.0.1",
            "persistence true",
            f"persistence_location {folder}/",
            "autosave_on_changes true",
            "autosave_interval 1",
            "max_queued_messages 100000",
            *(settings or ["allow_anonymous true"]),
        ]
        self._file.write_text("\n".join([*lines, ""]))

    def __enter__(self):
        program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "mosquitto is not on PATH: `make test` installs it"
        self._process = subprocess.Popen([program, "-c", self._file], stderr=subprocess.DEVNULL)
        wait_until(lambda: listens(self.port), "Mosquitto", 20)
        return self

    def __exit__(self, *failure):
        self._process.kill()
        self._process.wait()

    def crash(self):
        self.__exit__()
        self.__enter__()


class Phone:
    """A client that publishes as OwnTracks does, and keeps all that it hears on some topics."""

    def __init__(self, broker, *topics, name="", login=None, ca=None):
        self.heard, subscribed = [], threading.Event()
        self._client = client = Client(CallbackAPIVersion.VERSION2, name, clean_session=not name)
        client.on_message = lambda _, __, m: self.heard.append((m.topic, m.payload))
        client.on_connect = lambda *_: client.subscribe([(t, 1) for t in ("sync", *topics)])
        client.on_subscribe = lambda *_: subscribed.set()
        client.reconnect_delay_set(1, 1)
        if login:
            client.username_pw_set(*login)
            client.tls_set(str(ca))
        client.connect("127.0.0.1", broker.port)
        client.loop_start()
        assert subscribed.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self._client.disconnect()
        self._client.loop_stop()

    def publish(self, topic, payloads):
        for sent in [self._client.publish(topic, payload, 1) for payload in payloads]:
            wait_until(lambda sent=sent: sent._published, "the broker's acknowledgement")

    def report(self, events, user="anna/pixel"):
        fixes = (
            {"_type": "location", "tst": e["time"], "lat": e["lat"], "lon": e["lon"]}
            for e in events
        )
        self.publish(f"owntracks/{user}", [orjson.dumps(fix, default=float) for fix in fixes])

    def on(self, topic):
        return [orjson.loads(payload) for each, payload in self.heard if each == topic and payload]


def retained(broker):
    with Phone(broker, "roamcast/#", "homeassistant/#") as phone:
        phone.publish("sync", [b"."])
        wait_until(lambda: ("sync", b".") in phone.heard, "the retained messages")
        return {topic: payload for topic, payload in phone.heard if topic != "sync" and payload}


class Receiver:
    """Checks each post's signature, and answers as `status` says. It listens within `with`."""

    def __init__(self, secret=SECRET):
        self.port, self.accepted, self.secret = free_port(), [], secret
        self.url, self.status = f"http://127.0.0.1:{self.port}/hook", lambda notification: 204

    def __enter__(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                notification = Webhook(receiver.secret).verify(body, dict(self.headers))
                assert notification["id"] == self.headers["webhook-id"]
                if (status := receiver.status(notification)) < 300:
                    receiver.accepted.append(notification)
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Server(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *failure):
        self._server.shutdown()
        self._server.server_close()

    def ids(self):
        return list(dict.fromkeys(each["id"] for each in self.accepted))
