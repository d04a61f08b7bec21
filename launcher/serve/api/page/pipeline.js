// The live picture of the pipeline. The server sends totals, and each rate is the difference of two answers.

import { request } from "./api.js";

const element = (id) => document.getElementById(id);
const rates = Array(60).fill(0);
let previous = null;

const percent = (share) => `${100 * share}%`;
const size = (bytes) => (bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : `${Math.round(bytes / 1e6)} MB`);

function draw(now, before) {
  const rate = (later, earlier) => (now === before ? 0 : Math.max(0, later - earlier) / (now.seconds - before.seconds));
  rates.shift();
  rates.push(rate(now.generated_tokens, before.generated_tokens));
  const highest = Math.max(1, ...rates);
  const points = rates.map((value, second) => `${second},${19 - (18 * value) / highest}`);
  element("history").firstElementChild.setAttribute("points", points.join(" "));
  element("model").textContent = document.title = now.model;
  element("rate").textContent = rates.at(-1).toFixed(1);
  element("running").textContent = now.running;
  element("waiting").textContent = now.waiting;

  const list = element("stages");
  if (list.children.length !== now.stages.length) {
    list.replaceChildren(...now.stages.map(() => element("stage").content.cloneNode(true)));
  }
  const layers = now.stages.at(-1).last_layer + 1;
  now.stages.forEach((stage, number) => {
    const part = (name) => list.children[number].querySelector(`.${name}`);
    const earlier = before.stages[number] ?? stage;
    const busy = Math.min(1, rate(stage.busy_seconds, earlier.busy_seconds));
    part("host").textContent = stage.host;
    part("device").textContent = `${stage.engine} on ${stage.device}`;
    part("layers").textContent = `Layers ${stage.first_layer}–${stage.last_layer} of ${layers}`;
    part("memory").textContent = stage.memory ? size(stage.memory) : "";
    part("busy").textContent = `${Math.round(100 * busy)}% busy`;
    part("tokens").textContent = `${Math.round(rate(stage.tokens, earlier.tokens))} tokens/s`;
    part("share").style.marginLeft = percent(stage.first_layer / layers);
    part("share").style.width = percent((stage.last_layer - stage.first_layer + 1) / layers);
    part("load").style.width = percent(busy);
  });
}

async function poll() {
  try {
    const now = await (await request("pipeline", { signal: AbortSignal.timeout(10000) })).json();
    draw(now, previous ?? now);
    previous = now;
    Object.assign(element("state"), { textContent: "Online", className: "online" });
  } catch (error) {
    const locked = error.hadKey ? "Wrong key" : "Needs a key";
    Object.assign(element("state"), { textContent: error.status === 401 ? locked : "Offline", className: "error" });
    previous = null;
  }
  setTimeout(poll, 1000);
}

poll();
