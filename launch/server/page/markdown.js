// This renders the Markdown that models write as elements. HTML stays text, and no image is fetched.
const MOST_DEPTH = 12; // of lists, quotes and emphasis; what lies deeper stays text

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const FORMULA = /^ *(\$\$|\\\[) *$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// The bounds keep a text full of unclosed marks from taking quadratic time. Formulas and backslashes stay as they
// are, and a mark counts only at the edge of a word: (a+b)*(c+d)*e, *.txt and C:\_me must lose no character.
const INLINE = new RegExp(
  [
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,2000}?)(?<!`)\k<ticks>(?!`)/,
    /(?<formula>\\\(.{1,500}?\\\)|\\\[.{1,500}?\\\]|\$(?!\s)[^$`\n]{1,500}(?<!\s)\$(?!\d))/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<address>https?:\/\/(?:[^\s<>"`()\u3000-\u303f\uff00-\uffef]|\([^\s()]{0,200}\)){1,2000}(?<![.,:;!?'\]*_]))/,
    /(?<![\w*)\]\\/])\*\*(?<strong>[^\s*/].{0,1000}?|\*[^\s*].{0,1000}?)(?<![\s(/])\*\*(?!\*)/,
    /(?<![\w*)\]\\/.])\*(?<em>[^\s*.].{0,1000}?)(?<![\s*(/\\])\*(?![\w*(])/,
    /(?<![\w)\]}\\/])_(?<low>[^\s_].{0,1000}?)(?<![\s_\\])_(?!\w)/,
    /~~(?<del>[^\s~].{0,1000}?)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

const READERS = [fencedCode, formula, heading, rule, quote, list, table, indentedCode, paragraph];

const markdown = (text) => blocks(text.split(/\r?\n/), 0);

// Each reader gets the lines and where a block may start. It returns the block and the line after it, or nothing.
function blocks(lines, depth) {
  const readers = depth < MOST_DEPTH ? READERS : [paragraph];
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
const unmarked = (line) => line.replace(ITEM, (mark) => " ".repeat(mark.length));

// All lines move by the same amount, so that code keeps its shape.
function outdented(lines, most) {
  const shared = lines.reduce((least, line) => (line.trim() ? Math.min(least, indentOf(line)) : least), most);
  return lines.map((line) => line.slice(Math.min(shared, indentOf(line))));
}

// Returns the line that closes the fence which this one opens, if it opens one. While it streams, a block has no end.
function closingFence(lines, at) {
  const [, indent, fence] = FENCE.exec(unmarked(lines[at])) ?? [];
  const closes = (line) => /^\s*(`+|~+)\s*$/.test(line) && line.includes(fence) && indentOf(line) < indent.length + 4;
  return fence && endOfRun(lines, at + 1, (line) => !closes(line));
}

function codeFigure(language, lines) {
  const caption = element("figcaption", "", element("span", "", language), element("button", "copy", "Copy"));
  return element("figure", "", caption, element("pre", "", element("code", "", lines.join("\n"))));
}

function fencedCode(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  const end = fence && closingFence(lines, at);
  return fence && [codeFigure(language, outdented(lines.slice(at + 1, end), indent.length)), end + 1];
}

function indentedCode(lines, at) {
  const end = endOfRun(lines, at, (line) => !line.trim() || indentOf(line) >= 4);
  const code = outdented(lines.slice(at, end), 4);
  return end > at && [codeFigure("", code.slice(0, code.findLastIndex((line) => line.trim()) + 1)), end];
}

function formula(lines, at) {
  if (!FORMULA.test(lines[at])) return;
  const end = endOfRun(lines, at + 1, (line) => line.trim() && !/(\$\$|\\])\s*$/.test(line)) + 1;
  return [element("p", "", lines.slice(at, end).join("\n")), end];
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
    const own = [];
    do {
      const end = (closingFence(lines, at) ?? at) + 1; // code belongs to the item, however it is indented
      const part = [own.length ? lines[at] : unmarked(lines[at]), ...lines.slice(at + 1, end)];
      own.push(part[0].startsWith("\t") ? [part[0].slice(1)] : outdented(part, item[0].length));
      at = end;
    } while (at < lines.length && (/^(\t|\s*$)/.test(lines[at]) || indentOf(lines[at]) > indent.length + 1));
    made.append(element("li", "", ...blocks(own.flat(), depth + 1)));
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
  const startsBlock = (line) => [FENCE, FORMULA, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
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
  const { code, formula, label, target, address, strong, em, low, del } = found.groups;
  if (formula) return formula;
  if (code) return element("code", "", code);
  if (address) return link(address, address);
  if (target) return link(/^$|:\/\//.test(label) ? label || target : inline(label, depth), target) ?? found[0];
  return element(strong ? "strong" : del ? "del" : "em", "", inline(strong ?? em ?? low ?? del, depth));
}

function link(label, target) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return null;
  return Object.assign(element("a", "", label), { href: target, title: target, target: "_blank", rel: "noopener noreferrer" });
}
