// This polls /status, and draws the speed, the placement, the memory and the expert cache.
const POLL_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 4000; // a suspended server accepts connections, and never answers
const PENDING = "…";
const HOMES = {
  null: ["no routed experts", "grey"],
  stage: ["experts in the stage", "blue"],
  mixed: ["in stage and pool", "violet"],
  pool: ["in the CPU pool", "green"],
  ssd: ["paged from SSD", "orange"],
};
const PARTS = {
  weights: "blue",
  "KV and state": "green",
  buffers: "violet",
  "expert cache": "orange",
  "draft model": "yellow",
  "parked state": "pink",
  processes: "grey",
  CUDA: "grey",
};

// Where an expert is, with its colour, also as the canvas needs it.
const IN_VRAM = ["in VRAM", "green", "47 158 110"];
const IN_RAM = ["in RAM", "orange", "224 123 26"];
const ON_DISK = ["on disk", "blue", "59 118 214"];

function coloured(className, colour, title = "") {
  const made = element("span", className);
  made.style.background = `var(--${colour})`;
  made.title = title;
  return made;
}

const legend = (entries) => entries.map(([label, colour]) => element("span", "", coloured("swatch", colour), label));
const size = (bytes) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
const percent = (share) => `${Math.round(100 * share)}%`;

// `pieces` are [share of the whole, colour, title].
function bar(label, pieces, amount) {
  const spans = pieces.map(([share, colour, title]) => {
    const span = coloured("", colour, title);
    span.style.width = `${100 * share}%`;
    return span;
  });
  return [element("span", "", label), element("div", "bar", ...spans), element("span", "amount", amount)];
}

function drawPlan({ stages, homes, memory }) {
  const boxes = stages.map(({ device, layers: [first, last] }) => {
    const cells = homes.slice(first, last + 1).map((home, offset) => {
      const [label, colour] = HOMES[home];
      return coloured("", colour, `layer ${first + offset}: ${label}`);
    });
    const box = element("div", "stage", `${device}: ${first}–${last}`, element("div", "cells", ...cells));
    box.style.flex = `${cells.length} 1 90px`;
    return box;
  });
  $("layers").replaceChildren(...boxes);
  $("homes").replaceChildren(...legend([...new Set(homes)].map((home) => HOMES[home])));

  const bars = memory.flatMap(({ device, parts, limit }) => {
    const used = Object.values(parts).reduce((sum, bytes) => sum + bytes, 0);
    const pieces = Object.entries(parts).map(([name, bytes]) => [bytes / limit, PARTS[name], `${name}: ${size(bytes)}`]);
    return bar(device, pieces, `${size(used)} of ${size(limit)}`);
  });
  $("memory").replaceChildren(...bars);
  $("parts").replaceChildren(...legend(Object.entries(PARTS).filter(([name]) => memory.some(({ parts }) => parts[name]))));
}

// Counters jump when a micro-batch returns, which may take many polls. So each is divided by the time that its
// work took, and a figure stands until the next one returns. Null means that none has yet.
function ratesOf(now, before, standing) {
  const isActive = now.running > 0;
  const rate = (count, seconds, last) => {
    const taken = now[seconds] - before[seconds];
    if (taken > 0) return (count(now) - count(before)) / taken;
    if (!isActive || now.working_seconds !== before.working_seconds) return 0; // idle, other work, or a restart
    return standing?.isActive ? last : null;
  };
  const busy = Object.keys(now.busy_seconds).map((worker) => [
    worker,
    rate((status) => status.busy_seconds[worker] ?? 0, "working_seconds", standing?.busy[worker] ?? null),
  ]);
  return {
    isActive,
    decode: rate((status) => status.generated_tokens, "decode_seconds", standing?.decode),
    prefill: rate((status) => status.prompt_tokens, "prefill_seconds", standing?.prefill),
    busy: Object.fromEntries(busy),
  };
}

function drawActivity({ running, waiting }, { decode, prefill, busy }) {
  $("decode").textContent = decode?.toFixed(1) ?? PENDING;
  $("prefill").textContent = prefill?.toFixed(0) ?? PENDING;
  $("running").textContent = running;
  $("waiting").textContent = waiting;
  const bars = Object.entries(busy).flatMap(([worker, rate]) => {
    const share = Math.min(Math.max(rate, 0), 1);
    return bar(`${worker} busy`, [[share, "blue"]], rate === null ? PENDING : percent(share));
  });
  $("busy").replaceChildren(...bars);
}

function drawHits({ hits, misses, vram }) {
  $("sources").hidden = !vram;
  if (!vram) {
    $("hits").textContent = hits + misses ? `${percent(hits / (hits + misses))} hits` : "";
    return;
  }
  $("hits").textContent = `copies into VRAM: ${vram.copies}`;
  const total = vram.hits + hits + misses || 1;
  const sources = [
    ["VRAM hits", vram.hits, IN_VRAM],
    ["RAM hits", hits, IN_RAM],
    ["disk reads", misses, ON_DISK],
  ];
  const bars = sources.flatMap(([label, count, [, colour]]) => bar(label, [[count / total, colour, `${count}`]], percent(count / total)));
  $("sources").replaceChildren(...bars);
}

function drawHeat({ layers, uses, resident, vram }) {
  $("places").replaceChildren(...legend(vram ? [IN_VRAM, IN_RAM, ON_DISK] : [IN_RAM, ON_DISK]));
  const canvas = $("heat");
  $("map").hidden = !uses.length;
  [canvas.width, canvas.height] = [Math.max(0, ...uses.map((row) => row.length)), uses.length];
  const axis = (name, ends) => ends.map((end) => element("span", "", `${name} ${end}`));
  $("layer-axis").replaceChildren(...axis("layer", [layers[0], layers.at(-1)]));
  $("expert-axis").replaceChildren(...axis("expert", [0, canvas.width - 1]));
  const pen = canvas.getContext("2d");
  uses.forEach((row, y) => {
    const most = Math.max(...row, 1);
    row.forEach((count, x) => {
      const strength = Math.sqrt(count / most);
      const place = vram?.resident[y][x] ? IN_VRAM : resident[y][x] ? IN_RAM : ON_DISK;
      pen.fillStyle = `rgb(${place[2]} / ${(place === ON_DISK ? 0 : 0.3) + 0.7 * strength})`;
      pen.fillRect(x, y, 1, 1);
    });
  });
}

function showState(problem) {
  if (!problem && $("state").classList.contains("down")) document.dispatchEvent(new Event("recovered"));
  $("state").textContent = problem ?? "ready";
  $("state").classList.toggle("down", Boolean(problem));
}

let latestStatus = null;
let latestRates = null;

function drawStatus(now) {
  $("model").textContent = now.model;
  showState(now.problem);
  if (JSON.stringify(now.plan) !== JSON.stringify(latestStatus?.plan)) drawPlan(now.plan);
  latestRates = ratesOf(now, latestStatus ?? now, latestRates);
  latestStatus = now;
  drawActivity(now, latestRates);
  $("experts").hidden = !now.experts;
  if (now.experts) {
    drawHits(now.experts);
    drawHeat(now.experts);
  }
}

async function poll() {
  try {
    if (!document.hidden) {
      drawStatus(await (await call("status", { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) })).json());
      $("dashboard").classList.remove("stale");
    }
  } catch (error) {
    showState(inWords(error));
    $("dashboard").classList.add("stale");
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

poll();
