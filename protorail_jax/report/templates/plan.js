// The search keeps the rows that name the text, and the hosts of the VMs that do. Without scripts the page is whole.
const search = document.querySelector("#search");
const plain = (text) => text.normalize("NFKC").toLowerCase().trim();
const namesOf = (row) => [...row.querySelectorAll("bdi")].map((name) => plain(name.textContent));
const MOST_OPENED = 100; // rows. Laying out thousands would make typing slow
let rows, wereOpen;

search.parentElement.hidden = false;
search.addEventListener("input", () => {
  rows ??= [...document.querySelectorAll("[data-find]")].map((row) => [row, namesOf(row)]);
  wereOpen ??= [...document.querySelectorAll("details:has([data-find])")].map((list) => [list, list.open]);
  const wanted = plain(search.value), found = new Map();
  // A whole name finds only what has that name, so that "web-1" leaves out "web-10".
  const isWhole = wanted && rows.some(([, names]) => names.includes(wanted));
  const matches = (name) => (isWhole ? name === wanted : name.includes(wanted));
  const homes = new Set(rows.flatMap(([row, [vm, ...hosts]]) => (row.dataset.find === "VM" && matches(vm) ? hosts : [])));
  for (const [row, names] of rows) {
    const isFound = names.some(matches) || (row.dataset.find === "host" && homes.has(names[0]));
    if (!row.classList.toggle("unfound", !isFound)) found.set(row.dataset.find, (found.get(row.dataset.find) ?? 0) + 1);
  }
  for (const [list, wasOpen] of wereOpen) {
    const hits = list.querySelectorAll("[data-find]:not(.unfound)").length;
    list.classList.toggle("unfound", !hits);
    list.open = wasOpen || (Boolean(wanted) && hits <= MOST_OPENED);
  }
  document.body.classList.toggle("searching", Boolean(wanted));
  const counts = [...found].map(([noun, count]) => `${count} ${noun}${count === 1 ? "" : "s"}`).join(", ");
  document.querySelector("#count").textContent = wanted && (counts || "Nothing has that name");
});
