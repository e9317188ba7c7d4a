// This renders the Markdown that models write as elements. HTML stays text, and no image is fetched.
const MOST_DEPTH = 12; // of lists, quotes and emphasis; what lies deeper stays text

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// The bounds keep a text full of unclosed marks from taking quadratic time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,2000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<address>https?:\/\/[^\s<>]{0,2000}[^\s<>.,:;!?'")\]*_])/,
    /(?<![\w*])\*\*(?<strong>[^\s*].{0,1000}?|\*[^\s*].{0,1000}?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w*])\*(?<em>[^\s*].{0,1000}?)(?<![\s*])\*(?!\*)/,
    /(?<!\w)_(?<low>[^\s_].{0,1000}?)(?<![\s_])_(?!\w)/,
    /~~(?<del>[^\s~].{0,1000}?)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

const markdown = (text) => blocks(text.split(/\r?\n/), 0);

// Each reader gets the lines and where a block may start. It returns the block and the line after it, or nothing.
function blocks(lines, depth) {
  const readers = depth < MOST_DEPTH ? [codeBlock, heading, rule, quote, list, table, paragraph] : [paragraph];
  const made = [];
  for (let at = 0; at < lines.length; ) {
    let found = !lines[at].trim() && [null, at + 1];
    for (const read of readers) found ||= read(lines, at, depth);
    if (found[0]) made.push(found[0]);
    at = found[1];
  }
  return made;
}

function endOfRun(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.search(/[^ ]|$/);
const outdented = (line, most) => line.slice(Math.min(indentOf(line), most));

function codeBlock(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closes = (line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const end = endOfRun(lines, at + 1, (line) => !closes(line)); // while it streams, a block has no end yet
  const code = lines.slice(at + 1, end).map((line) => outdented(line, indent.length));
  const caption = element("figcaption", "", element("span", "", language), element("button", "copy", "Copy"));
  return [element("figure", "", caption, element("pre", "", element("code", "", code.join("\n")))), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  return marks && [element(`h${Math.min(marks.length + 2, 6)}`, "", inline(text)), at + 1]; // the page has h1 and h2
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [element("hr", ""), at + 1];
}

function quote(lines, at, depth) {
  const end = endOfRun(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && [element("blockquote", "", ...blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const [, indent, mark] = ITEM.exec(lines[at]) ?? [];
  if (!mark) return;
  const made = element(/\d/.test(mark) ? "ol" : "ul", "");
  if (made.tagName === "OL") made.start = parseInt(mark);
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && item[2].at(-1) === mark.at(-1); ) {
    const end = endOfRun(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const more = lines.slice(at + 1, end).map((line) => outdented(line, item[0].length));
    made.append(element("li", "", ...blocks([lines[at].slice(item[0].length), ...more], depth + 1)));
    at = end;
  }
  return [made, at];
}

const startsTable = (lines, at) => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

function table(lines, at) {
  if (!startsTable(lines, at)) return;
  const end = endOfRun(lines, at + 2, (line) => line.includes("|"));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", "", ...cells.map((cell) => element(tag, "", inline(cell.trim().replaceAll("\\|", "|")))));
  };
  return [element("table", "", row(lines[at], "th"), ...lines.slice(at + 2, end).map((line) => row(line, "td"))), end];
}

function paragraph(lines, at) {
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
  const end = endOfRun(lines, at + 1, (line, number) => line.trim() && !startsBlock(line) && !startsTable(lines, number));
  return [element("p", "", inline(lines.slice(at, end).join("\n"))), end];
}

function inline(text, depth = 0) {
  const made = new DocumentFragment();
  let at = 0;
  for (const found of depth < MOST_DEPTH ? text.matchAll(INLINE) : []) {
    made.append(text.slice(at, found.index), span(found, depth + 1));
    at = found.index + found[0].length;
  }
  made.append(text.slice(at));
  return made;
}

function span(found, depth) {
  const { escaped, code, label, target, address, strong, em, low, del } = found.groups;
  if (escaped) return escaped;
  if (code) return element("code", "", code);
  if (target || address) return link(label || target || address, target ?? address) ?? found[0];
  return element(strong ? "strong" : del ? "del" : "em", "", inline(strong ?? em ?? low ?? del, depth));
}

function link(label, target) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return null;
  return Object.assign(element("a", "", label), { href: target, title: target, target: "_blank", rel: "noopener noreferrer" });
}
