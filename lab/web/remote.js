// The page that `lab` serves. Its requests go to the server over a WebSocket.
import { readPageData } from "./dom.js";
import { LiveLab } from "./live.js";

const DISCONNECTED = {
  type: "error",
  message: "The lab's server has stopped or is full. Start it again, and reload this page.",
};

function connectToServer(handleMessage) {
  const socket = new WebSocket(`ws://${location.host}/flight`);
  const { promise: opened, resolve } = Promise.withResolvers();
  socket.addEventListener("open", resolve);
  socket.addEventListener("message", (event) => handleMessage(JSON.parse(event.data)));
  socket.addEventListener("close", () => handleMessage(DISCONNECTED));
  return async (request) => {
    await opened;
    if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify(request));
    else handleMessage(DISCONNECTED);
  };
}

new LiveLab(readPageData(), connectToServer);
