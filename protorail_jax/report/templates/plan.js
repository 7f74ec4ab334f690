// The search keeps the hosts, steps and VMs that name the text. Without scripts the page is whole.
const search = document.querySelector("#search");
const namesOf = (row) => [...row.querySelectorAll("bdi, .name, .note")].map((cell) => cell.textContent).join("\n").toLowerCase();
const MOST_OPENED = 100; // rows. Laying out thousands would make typing slow
let rows, wereOpen;

search.parentElement.hidden = false;
search.addEventListener("input", () => {
  rows ??= [...document.querySelectorAll("[data-find]")].map((row) => [row, namesOf(row)]);
  wereOpen ??= [...document.querySelectorAll("details:has([data-find])")].map((list) => [list, list.open]);
  const wanted = search.value.trim().toLowerCase(), found = new Map();
  for (const [row, names] of rows) {
    if (!row.classList.toggle("unfound", !names.includes(wanted))) found.set(row.dataset.find, (found.get(row.dataset.find) ?? 0) + 1);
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
