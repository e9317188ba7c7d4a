const POLL_MILLISECONDS = 1000;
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
  "parked state": "line",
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

const legend = (entries) => entries.flatMap(([label, colour]) => [coloured("swatch", colour), label]);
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

function drawActivity(now, before) {
  // Counters start again when the server does.
  const rate = (read) => Math.max((read(now) - read(before)) / (now.seconds - before.seconds), 0) || 0;
  $("decode").textContent = rate((status) => status.generated_tokens).toFixed(1);
  $("prefill").textContent = rate((status) => status.prompt_tokens).toFixed(0);
  $("running").textContent = now.running;
  $("waiting").textContent = now.waiting;
  const bars = Object.keys(now.busy_seconds).flatMap((worker) => {
    const share = Math.min(rate((status) => status.busy_seconds[worker]), 1);
    return bar(`${worker} busy`, [[share, "blue"]], percent(share));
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

function drawHeat({ uses, resident, vram }) {
  $("places").replaceChildren(...legend(vram ? [IN_VRAM, IN_RAM, ON_DISK] : [IN_RAM, ON_DISK]));
  const canvas = $("heat");
  for (const part of [canvas, canvas.nextElementSibling]) part.style.display = uses.length ? "" : "none";
  [canvas.width, canvas.height] = [Math.max(0, ...uses.map((row) => row.length)), uses.length];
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

function showState(text, down) {
  $("state").textContent = text;
  $("state").classList.toggle("down", down);
}

async function poll(before) {
  let now = before;
  try {
    if (!document.hidden) {
      now = await (await call("status")).json();
      $("model").textContent = now.model;
      showState(now.problem ?? "ready", Boolean(now.problem));
      if (JSON.stringify(now.plan) !== JSON.stringify(before?.plan)) drawPlan(now.plan);
      drawActivity(now, before ?? now);
      $("experts").hidden = !now.experts;
      if (now.experts) {
        drawHits(now.experts);
        drawHeat(now.experts);
      }
    }
  } catch (error) {
    showState(error instanceof TypeError ? "the server does not answer" : error.message, true);
  }
  setTimeout(poll, POLL_MILLISECONDS, now);
}

poll(null);
