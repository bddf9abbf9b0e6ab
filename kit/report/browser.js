// The rollout browser. Text reaches the page through textContent alone.
const PAGE = 48;
const byId = (id) => document.getElementById(id);
const rollouts = JSON.parse(byId("groups").textContent).flatMap(({ rollouts, ...group }) =>
  rollouts.map((rollout) => ({ ...group, ...rollout })),
);
const columns = [
  { title: "step", value: (r) => r.step },
  { title: "group", value: (r) => r.group },
  { title: "prompt", value: (r) => r.prompt + (r.answer ? `\ngold: ${r.answer}` : ""), isText: true, hasImages: true },
  { title: "completion", value: (r) => r.text, isText: true, hasTurns: true },
  { title: "advantage", value: (r) => r.advantage, digits: 2, isSigned: true },
  { title: "total", value: (r) => r.reward, digits: 2 },
  ...Object.keys(rollouts[0]?.rewards ?? {}).map((name) => ({ title: name, value: (r) => r.rewards[name], digits: 2 })),
  { title: "ended early", value: (r) => r.ending },
];
let sort = { column: columns[0], sign: 1 };
let page = 0;

function matching() {
  const words = byId("search").value.toLowerCase();
  const isWanted = (r, key) => byId(key).value === "" || r[key] === Number(byId(key).value);
  const key = (r) => sort.column.value(r) ?? -Infinity;
  const said = (r) => [r.prompt, r.text, ...r.lines.map(([, , text]) => text)].join("\n").toLowerCase();
  return rollouts
    .filter((r) => isWanted(r, "step") && isWanted(r, "group") && said(r).includes(words))
    .sort((a, b) => sort.sign * ((key(a) > key(b)) - (key(a) < key(b))));
}

function turn([kind, label, text]) {
  const block = Object.assign(document.createElement("div"), { className: `turn ${kind}` });
  block.append(Object.assign(document.createElement("b"), { textContent: label }), text);
  return block;
}

function draw() {
  const rows = matching();
  page = Math.max(0, Math.min(page, Math.ceil(rows.length / PAGE) - 1));
  const body = byId("rollouts").tBodies[0];
  body.replaceChildren();
  for (const rollout of rows.slice(page * PAGE, (page + 1) * PAGE)) {
    const row = body.insertRow();
    for (const column of columns) {
      const value = column.value(rollout);
      const cell = row.insertCell().appendChild(document.createElement("div"));
      cell.textContent = column.digits ? (value?.toFixed(column.digits) ?? "–") : value;
      cell.className = column.isText ? "text" : column.isSigned && value ? (value > 0 ? "up" : "down") : "";
      if (column.hasImages) {
        cell.before(...rollout.images.map((src) => Object.assign(new Image(), { src, alt: "The prompt's image" })));
      }
      if (column.hasTurns && rollout.lines.length) {
        cell.classList.add("turns");
        cell.replaceChildren(...rollout.lines.map(turn));
      }
    }
  }
  const last = Math.min((page + 1) * PAGE, rows.length);
  byId("position").textContent = rows.length ? `${page * PAGE + 1}–${last} of ${rows.length}` : "Nothing matches";
  for (const column of columns) {
    column.header.setAttribute("aria-sort", column !== sort.column ? "none" : sort.sign > 0 ? "ascending" : "descending");
  }
}

function goTo(newPage) {
  page = newPage;
  draw();
}

for (const column of columns) {
  column.header = byId("rollouts").tHead.rows[0].appendChild(document.createElement("th"));
  column.header.appendChild(document.createElement("button")).textContent = column.title;
  column.header.onclick = () => {
    sort = { column, sign: sort.column === column ? -sort.sign : -1 };
    goTo(0);
  };
}
for (const id of ["search", "step", "group"]) byId(id).oninput = () => goTo(0);
byId("previous").onclick = () => goTo(page - 1);
byId("next").onclick = () => goTo(page + 1);
draw();
