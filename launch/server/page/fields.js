// This keeps what is typed: the draft, the system prompt and the temperature. All tabs share them.
const FIELDS = ["prompt", "system", "temperature"];

function showField(name, text) {
  const box = $(name);
  if (box.value !== text) box.value = text;
  if (name !== "prompt") return;
  following(() => {
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight + 2}px`; // with its border
  });
}

function setField(name, text) {
  keep(name, text);
  showField(name, text);
}

for (const name of FIELDS) {
  showField(name, recall(name, ""));
  $(name).addEventListener("input", () => setField(name, $(name).value));
  window.addEventListener("storage", ({ key }) => key === storageKey(name) && showField(name, recall(name, "")));
}
