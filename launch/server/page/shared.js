// These are the helpers that the page's parts share: elements, the browser's storage, and calls to the server.
// Text enters the page only through textContent and append(), so none is ever read as HTML.
const $ = (id) => document.getElementById(id);

const NO_ANSWER = "The server does not answer.";
const WRONG_KEY = "The key is wrong.";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// A browser may forbid storage or run out of it. The page then works on, from memory.
const storageKey = (name) => `pipe.1.${name}`; // with the format's version

function recall(name, otherwise, storage = "localStorage") {
  try {
    const kept = JSON.parse(window[storage].getItem(storageKey(name)));
    return kept?.constructor === otherwise.constructor ? kept : otherwise;
  } catch {
    return otherwise;
  }
}

function keep(name, value, storage = "localStorage") {
  try {
    window[storage].setItem(storageKey(name), JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

let apiKey = recall("key", "", "sessionStorage"); // it ends with the tab
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  keep("key", apiKey, "sessionStorage");
  $("prompt").focus();
});

// Paths are relative, so that the page also works behind a proxy's prefix.
async function call(path, { body, signal } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (/^[!-~]+$/.test(apiKey)) headers.Authorization = `Bearer ${apiKey}`; // no other key fits in a header
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  $("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  if (response.status === 401) throw new Error(apiKey ? WRONG_KEY : "The server needs an API key.");
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error?.message ?? `The server answered ${response.status}.`);
}

// fetch() raises a TypeError for any failure of the network.
const inWords = (error) => (error instanceof TypeError || error.name === "TimeoutError" ? NO_ANSWER : error.message);
