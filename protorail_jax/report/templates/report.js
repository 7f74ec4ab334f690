// The VM table. Only one page of rows is ever in the document, and names enter it only as text.
"use strict";

const PAGE_ROWS = 20;
const PRINTED_ROWS = 2000;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("vm-data").textContent);
const named = ({ names, index }) => index.map((at) => names[at] ?? "");
const percent = (value) => `${value.toFixed(1)}%`;

const columns = [
  { heading: "VM", values: data.id },
  data.service.names.length && { heading: "Service", values: named(data.service) },
  data.prototype.names.length && { heading: "Prototype", values: named(data.prototype) },
  { heading: "vCPUs", values: data.vcpus, format: String },
  { heading: "Mean peak", values: data.mean, format: percent },
  { heading: "Highest peak", values: data.highest, format: percent },
  { heading: "Mean rate", values: data.rate, format: percent },
  { heading: "Cores saved", values: data.saved, format: (cores) => cores.toFixed(2) },
].filter(Boolean);

const textColumns = columns.filter((column) => !column.format);
const plain = (text) => text.normalize("NFKC").toLowerCase().trim().replace(/\s+/g, " ");
const names = data.id.map((_, row) => textColumns.map(({ values }) => plain(values[row])));
const byName = new Intl.Collator("en", { numeric: true }).compare;
const order = data.id.map((_, row) => row);
let found = order;
let first = 0;
let scope = "";

function cell(tag, column, text) {
  const element = document.createElement(tag);
  element.className = column.format ? "" : "name";
  element.dataset.label = column.heading;
  element.append(text);
  return element;
}

function draw(start, count) {
  const shown = found.slice(start, start + count);
  const rows = shown.map((row) => {
    const line = document.createElement("tr");
    line.append(...columns.map((column) => cell("td", column, (column.format ?? String)(column.values[row]))));
    return line;
  });
  byId("vm-table").tBodies[0].replaceChildren(...rows);
  const [from, to, total] = [start + 1, start + shown.length, found.length].map((n) => n.toLocaleString("en"));
  byId("count").textContent = found.length ? `${from} to ${to} of ${total}${scope}` : "No VM matches";
}

function showFrom(start) {
  first = start;
  draw(first, PAGE_ROWS);
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE_ROWS >= found.length;
}

// A whole name finds only what has that name, so that "steady" leaves out "steady 2". Else every word must occur.
function search() {
  const text = plain(byId("search").value);
  const words = text.split(" ");
  const exact = text ? order.filter((row) => names[row].includes(text)) : [];
  found = exact.length ? exact : order.filter((row) => words.every((word) => names[row].some((name) => name.includes(word))));
  scope = text && ` with ${exact.length ? "the name" : "each word of"} “${text}”`;
  showFrom(0);
}

function sortBy(column) {
  const { header, values, format } = column;
  const descending = header.ariaSort ? header.ariaSort === "ascending" : Boolean(format);
  const compare = format ? (a, b) => a - b : byName;
  order.sort((a, b) => (descending ? -1 : 1) * compare(values[a], values[b]));
  columns.forEach((other) => (other.header.ariaSort = null));
  header.ariaSort = descending ? "descending" : "ascending";
  search();
}

for (const column of columns) {
  const button = document.createElement("button");
  button.append(column.heading);
  button.addEventListener("click", () => sortBy(column));
  column.header = byId("vm-table").tHead.rows[0].appendChild(cell("th", column, button));
}
byId("search").addEventListener("input", search);
byId("previous").addEventListener("click", () => showFrom(first - PAGE_ROWS));
byId("next").addEventListener("click", () => showFrom(first + PAGE_ROWS));
addEventListener("beforeprint", () => draw(0, PRINTED_ROWS));
addEventListener("afterprint", () => showFrom(first));
sortBy(columns.at(-1));
