// This holds the conversation: it keeps it in the browser's storage, and shows it.
// An exchange has an id, a question, reasoning, an answer, and a note on how that ended. It may be marked as left out
// of what the model reads.
const UNFINISHED = "Unfinished.";

const storedExchanges = () => recall("chat", []).filter((each) => typeof each?.question === "string");
let exchanges = storedExchanges();
let current = null; // the exchange that this tab is answering
const earlierChats = []; // until a reload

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

// Replaces only the nodes that have changed, so that a selection or a click outlasts the next token.
function update(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    const node = old[index];
    if (!node) parent.append(child);
    else if (!node.cloneNode().isEqualNode(child.cloneNode())) node.replaceWith(child);
    else if (!node.isEqualNode(child) && node.nodeName !== "BUTTON") update(node, [...child.childNodes]);
  });
  old.slice(children.length).forEach((node) => node.remove());
}

const scrollToEnd = () => ($("messages").scrollTop = $("messages").scrollHeight);

// Makes a change. A reader who was at the end stays there, and any other is left alone.
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = $("messages");
  change();
  if (scrollHeight - scrollTop - clientHeight < 40) scrollToEnd();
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
  following(() => {
    view.querySelector(".reasoning").hidden = !exchange.reasoning;
    update(view.querySelector(".reasoning div"), markdown(exchange.reasoning));
    update(view.querySelector(".content"), markdown(exchange.answer));
    view.querySelector(".note").replaceChildren(...(exchange === current ? note : [exchange.note]));
  });
}

function drawConversation() {
  const log = $("messages");
  const ids = new Set(exchanges.map((each) => each.id));
  const leftOut = exchanges.filter((each) => each.isLeftOut).length;
  following(() => {
    for (const view of [...log.children]) if (!ids.has(view.id)) view.remove();
    exchanges.forEach((each, index) => {
      if (log.children[index]?.id !== each.id) log.insertBefore($(each.id) ?? viewOf(each), log.children[index]);
      $(each.id).classList.toggle("left-out", Boolean(each.isLeftOut));
      if (each !== current) drawExchange(each);
    });
    $("left-out").hidden = !leftOut;
    const oldest = leftOut === 1 ? "exchange" : `${leftOut} exchanges`;
    $("left-out").textContent = `The context is full, so the model no longer reads the oldest ${oldest}.`;
  });
  $("previous").hidden = !earlierChats.length;
}

function markLeftOut(count) {
  exchanges.forEach((each, index) => (each.isLeftOut = index < count));
  setExchanges(exchanges);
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
