// This holds the conversation: it keeps it in the browser's storage, and shows it.
// An exchange has an id, a question, reasoning, an answer, and a note on how that ended or how far it has come.
const UNFINISHED = "Unfinished.";

const storedExchanges = () => recall("chat", []).filter((each) => typeof each?.question === "string");
let exchanges = storedExchanges();
let current = null; // the exchange that this tab is answering
let cleared = []; // until a reload, for Undo

function newExchange(question) {
  return { id: `${Date.now()}-${Math.random()}`, question, reasoning: "", answer: "", note: UNFINISHED };
}

function setExchanges(changed) {
  exchanges = changed;
  saveExchanges();
  drawConversation();
}

function saveExchanges() {
  $("unsaved").hidden = keep("chat", exchanges);
}

// Replaces only the children that have changed, so that a selection or a click outlasts the next token.
function update(parent, children) {
  const old = [...parent.children];
  children.forEach((child, index) => {
    if (!old[index]) parent.append(child);
    else if (!old[index].isEqualNode(child)) old[index].replaceWith(child);
  });
  old.slice(children.length).forEach((child) => child.remove());
}

function viewOf(exchange) {
  const thoughts = element("details", "reasoning", element("summary", "", "Reasoning"), element("div", ""));
  thoughts.open = true;
  const answer = element("div", "message assistant", thoughts, element("div", "content"), element("p", "note"));
  const view = element("article", "", element("div", "message user", exchange.question), answer);
  view.id = exchange.id;
  return view;
}

function drawExchange(exchange, ...note) {
  const view = $(exchange.id);
  if (!view) return;
  const log = $("messages");
  const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  view.querySelector(".reasoning").hidden = !exchange.reasoning;
  update(view.querySelector(".reasoning div"), markdown(exchange.reasoning));
  update(view.querySelector(".content"), markdown(exchange.answer));
  view.querySelector(".note").replaceChildren(...(exchange === current ? note : [exchange.note]));
  if (isFollowing) log.scrollTop = log.scrollHeight;
}

function drawConversation() {
  const ids = new Set(exchanges.map((each) => each.id));
  for (const view of [...$("messages").children]) if (!ids.has(view.id)) view.remove();
  $("messages").append(...exchanges.map((each) => $(each.id) ?? viewOf(each)));
  for (const each of exchanges) if (each !== current) drawExchange(each);
  $("messages").scrollTop = $("messages").scrollHeight;
  $("undo").hidden = !cleared.length;
}

// Dims the oldest exchanges, which the model no longer reads.
function markLeftOut(count) {
  exchanges.forEach((each, index) => $(each.id).classList.toggle("left-out", index < count));
  $("left-out").hidden = !count;
  $("left-out").textContent = `The context is full, so the model no longer reads the oldest ${count} exchange(s).`;
}

// Tabs share one conversation. Whichever writes it last, an answer under way stays in it.
window.addEventListener("storage", (event) => {
  if (event.key !== storageKey("chat")) return;
  exchanges = storedExchanges().map((each) => (each.id === current?.id ? current : each));
  if (current && !exchanges.includes(current)) exchanges.push(current);
  drawConversation();
});

// navigator.clipboard is missing over plain HTTP from another machine.
$("messages").addEventListener("click", ({ target }) => {
  if (!target.matches(".copy")) return;
  const text = target.closest("figure").querySelector("code").textContent;
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  target.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  document.removeEventListener("copy", fill);
  setTimeout(() => (target.textContent = "Copy"), 2000);
});
