// This sends what the user types, and streams the answer into the conversation.
const DRAW_MILLISECONDS = 50;
const SAVE_MILLISECONDS = 1000;
const SHARE_FOR_AN_ANSWER = 1 / 4; // of the context, as in the terminal

let answering = null; // the AbortController of the answer under way

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the answer did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
}

function messagesFrom(first, exchange) {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const earlier = exchanges.slice(first).filter((each) => each !== exchange && (each.answer || each.reasoning));
  const turns = earlier.flatMap(({ question, answer }) => [
    { role: "user", content: question },
    { role: "assistant", content: answer },
  ]);
  return [...system, ...turns, { role: "user", content: exchange.question }];
}

// Returns how many of the oldest exchanges must be left out for an answer to have room.
async function leftOutFor(exchange, signal) {
  const post = async (path, body) => (await call(path, { body, signal })).json();
  const hasRoom = async (first) => {
    const { prompt } = await post("apply-template", { messages: messagesFrom(first, exchange) });
    const { tokens } = await post("tokenize", { content: prompt, add_special: true });
    return tokens.length < (1 - SHARE_FOR_AN_ANSWER) * latestStatus.plan.context;
  };
  let [least, most] = [0, exchanges.length - 1];
  if (!most || !latestStatus || (await hasRoom(0))) return 0;
  while (least + 1 < most) {
    const middle = Math.floor((least + most) / 2);
    if (await hasRoom(middle)) most = middle;
    else least = middle;
  }
  return most;
}

function progressNote({ processed, cache, total }) {
  const bar = Object.assign(element("progress", ""), processed > cache ? { max: total, value: processed } : {});
  return [bar, ` Reading the prompt: ${processed.toLocaleString("en")} of ${total.toLocaleString("en")} tokens`];
}

function closingNote(finish, timings = {}) {
  const speeds = [
    ["prompt", timings.prompt_n, timings.prompt_per_second],
    ["answer", timings.predicted_n, timings.predicted_per_second],
  ].flatMap(([label, count, speed]) => (speed ? [`${label}: ${count} tokens, ${speed.toFixed(1)} tokens/s`] : []));
  const cut = finish === "length" ? "Cut off: it reached its limit, or the context is full. " : "";
  return cut + speeds.join("; ");
}

async function stream(exchange, signal) {
  const leftOut = await leftOutFor(exchange, signal);
  const temperature = $("temperature").value ? $("temperature").valueAsNumber : undefined;
  const body = { model: "", messages: messagesFrom(leftOut, exchange), temperature, stream: true, return_progress: true };
  const response = await call("v1/chat/completions", { body, signal });
  markLeftOut(leftOut);
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    const { delta = {}, finish_reason } = event.choices[0] ?? {};
    if (event.prompt_progress) drawExchange(exchange, ...progressNote(event.prompt_progress));
    exchange.reasoning += delta.reasoning_content ?? "";
    exchange.answer += delta.content ?? "";
    if (finish_reason) exchange.note = closingNote(finish_reason, event.timings);
  }
}

// Draws and saves an answer as it grows, but not for each token. Returns the function that ends that.
function follow(exchange) {
  const whenGrown = (action, milliseconds) => {
    let length = 0;
    return setInterval(() => {
      const grown = exchange.reasoning.length + exchange.answer.length;
      if (grown > length) action();
      length = grown;
    }, milliseconds);
  };
  const timers = [whenGrown(() => drawExchange(exchange), DRAW_MILLISECONDS), whenGrown(saveExchanges, SAVE_MILLISECONDS)];
  return () => timers.forEach(clearInterval);
}

async function ask(question) {
  const exchange = newExchange(question);
  current = exchange;
  setExchanges([...exchanges, exchange]);
  setField("prompt", "");
  scrollToEnd();
  drawExchange(exchange, element("progress", ""), " Waiting for the model");
  setAnswering(new AbortController());
  showProblem("");
  const stopFollowing = follow(exchange);
  try {
    await stream(exchange, answering.signal);
    if (!exchange.answer && !exchange.reasoning) showProblem("The model's answer was empty.");
  } catch (error) {
    if (error.name === "AbortError") exchange.note = "Stopped.";
    else showProblem(inWords(error));
  }
  stopFollowing();
  current = null;
  setAnswering(null);
  takeBackUnanswered(exchange);
}

// A question that got no answer returns to the text box, before whatever has been typed since.
function takeBackUnanswered(exchange) {
  const isUnanswered = exchanges.includes(exchange) && !exchange.answer && !exchange.reasoning;
  if (isUnanswered) setField("prompt", [exchange.question, $("prompt").value].filter(Boolean).join("\n\n"));
  setExchanges(exchanges.filter((each) => each !== exchange || !isUnanswered));
}

function switchTo(chat) {
  answering?.abort();
  setExchanges(chat);
  scrollToEnd();
  showProblem("");
}

function setAnswering(controller) {
  answering = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

function showProblem(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (answering || !$("prompt").value.trim()) return;
  if (!$("temperature").checkValidity()) {
    $("settings").open = true;
    $("temperature").reportValidity();
    return;
  }
  ask($("prompt").value);
  $("prompt").focus();
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
// Send and Stop take each other's place, so the second click of a double click would undo the first.
$("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
$("stop").addEventListener("click", (event) => event.detail > 1 || answering?.abort());
$("composer").addEventListener("click", () => $("prompt").focus());
$("clear").addEventListener("click", () => {
  if (exchanges.length) earlierChats.push(exchanges);
  switchTo([]);
});
$("previous").addEventListener("click", () => {
  if (exchanges.length) earlierChats.unshift(exchanges); // it comes round again
  switchTo(earlierChats.pop());
});
window.addEventListener("pagehide", () => current && takeBackUnanswered(current));
document.addEventListener("recovered", () => showProblem(""));

drawConversation();
scrollToEnd();
