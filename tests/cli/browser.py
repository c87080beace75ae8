"""Drives headless Chromium through its DevTools protocol, over a pipe."""

import json
import os
import select
import shutil
import subprocess
import time

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--remote-debugging-pipe",
]
_PATIENCE = 120


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


class Browser:
    def __init__(self, folder, width=1440, height=900):
        flags = [*_FLAGS, f"--user-data-dir={folder}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # It reads commands from descriptor 3, and answers on 4.
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 0</dev/null 1>&2', "sh", find_chromium(), *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._count, self._unread, self._session = 0, b"", {}
        # What the page has asked for, and what it has thrown or been refused.
        self.requests, self.errors = [], []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.send(f"{domain}.enable")
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **size)

    def close(self):
        self._process.stdin.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()

    def send(self, method, **parameters):
        self._count += 1
        message = {"id": self._count, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._receive()).get("id") != self._count:
            event, details = answer.get("method"), answer.get("params")
            if event == "Network.requestWillBeSent":
                self.requests.append(details["request"]["url"])
            elif event in ("Runtime.exceptionThrown", "Log.entryAdded"):
                self.errors.append(details)
        assert "error" not in answer, answer
        return answer["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE)[0], "Chromium hangs"
            chunk = os.read(self._process.stdout.fileno(), 1 << 20)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, path):
        self.evaluate("document.body && delete document.body.dataset.state")
        self.requests, self.errors = [], []
        self.send("Page.navigate", url=path.resolve().as_uri())
        deadline = time.monotonic() + _PATIENCE
        while not (state := self.evaluate("document.body?.dataset.state")):
            assert time.monotonic() < deadline and not self.errors, self.errors
            time.sleep(0.02)
        assert state == "ready", self.errors

    def evaluate(self, script):
        answer = self.send(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.evaluate(f"{_all(selector)}.map((element) => element.textContent)")

    def click(self, selector, text="", count=1):
        """With the mouse, on the first match that holds the text."""
        x, y = self.evaluate(
            f"""{{
            const found = {_all(selector)}.find((e) => e.textContent.includes({json.dumps(text)}));
            found.scrollIntoView({{ block: "nearest" }});
            const box = found.getBoundingClientRect();
            [box.left + Math.min(box.width / 2, 100), box.top + Math.min(box.height / 2, 12)];
            }}"""
        )
        for number in range(1, count + 1):
            for kind in ("mousePressed", "mouseReleased"):
                place = {"x": x, "y": y, "button": "left", "clickCount": number}
                self.send("Input.dispatchMouseEvent", type=kind, **place)

    def choose(self, selector, option):
        self.evaluate(
            f"""{{
            const [select] = {_all(selector)};
            select.value = {json.dumps(option)};
            select.dispatchEvent(new Event("change"));
            }}"""
        )

    def search(self, text):
        self.evaluate("document.getElementById('search').select()")
        self.send("Input.insertText", text=text)


def _all(selector):
    return f"[...document.querySelectorAll({json.dumps(selector)})]"
