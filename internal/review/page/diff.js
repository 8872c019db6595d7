// Diffs: a card for each file, with numbered and coloured lines.

// Files are unfolded until this many lines are shown. The others are drawn when they are opened.
const UNFOLDED_LINES = 3000;
const LINE_CLASS = { "+": ".plus", "-": ".minus", "@": ".hunk", "\\": ".hunk" };
const OPERATION_CLASS = { added: ".good", deleted: ".bad" };

function numberedLines(hunks) {
  let before = 0, after = 0;
  return h("div.lines", hunks.replace(/\n$/, "").split("\n").map((line) => {
    const sign = line[0];
    let cells = ["", "", "", line];
    if (sign === "@") {
      [before, after] = line.match(/^@@ -(\d+)\S* \+(\d+)/)?.slice(1).map(Number) ?? [0, 0];
    } else if (sign !== "\\") {
      cells = [sign !== "+" && before++, sign !== "-" && after++, sign, line.slice(1)];
    }
    return h(`div${LINE_CLASS[sign] ?? ""}`, cells.map((cell) => h("span", block(String(cell || "")))));
  }));
}

// colouredText colours a patch that is part of a longer text.
function colouredText(text) {
  return text.split(/(?<=\n)/).map((line) => h(`div${LINE_CLASS[line[0]] ?? ""}`, block(line)));
}

const lineCounts = (added, deleted) => [h("span.good", `+${added}`), h("span.bad", `−${deleted}`)];

// A path may be listed for the working tree and for branches. No branch's name has a colon.
const fileKey = (file) => (file.branch ? `${file.branch}:${file.path}` : file.path);

function fileTags(file, view) {
  return [
    file.operation !== "modified" && h(`span.tag${OPERATION_CLASS[file.operation] ?? ""}`, file.operation),
    file.branch && h("span.tag", "in the commits for ", file.branch),
    file.mark && h("span.tag.warn", `${file.mark} in the project`),
    file.from && h("span.tag", "renamed from ", file.from),
    file.to && h("span.tag", "renamed to ", file.to),
    file.remark && h("span.tag", file.remark),
    view.review.steering?.includes(file.path) && h("span.tag.warn", "runs on your machine"),
    view.updated.has(fileKey(file)) && h("span.tag.warn", "changed while shown"),
    file.cut && h("span.tag.warn", "not shown in full"),
    file.binary ? h("span.faint", "binary") : lineCounts(file.added, file.deleted),
  ];
}

function fileBody(file) {
  return [
    file.hunks && numberedLines(file.hunks),
    file.cut && h("p.warn", "The rest is too long for this page. ", h("code", "sandbox-mcp diff"), " prints all of it."),
    !file.hunks && !file.cut && h("p.faint", file.binary ? "Binary, or too large to compare by line." : "No line changed."),
  ];
}

function fileCards(view) {
  let room = UNFOLDED_LINES;
  return view.review.files.map((file) => {
    const key = fileKey(file);
    const summary = keyed(`file ${key}`, h("summary", h("span.row", h("code.grow", file.path), fileTags(file, view))));
    const card = h("details.card.file", summary);
    const lines = (file.hunks ?? "").split("\n").length;
    const draw = () => card.open && card.childElementCount === 1 && append(card, fileBody(file));
    card.open = view.unfolded.get(key) ?? lines <= room;
    room -= card.open ? lines : 0;
    card.ontoggle = draw;
    summary.onclick = () => { view.unfolded.set(key, !card.open); };
    draw();
    return card;
  });
}

function diffTotals({ files, count: total }) {
  const sum = (field) => files.reduce((n, file) => n + file[field], 0);
  return total > 0 && [h("span.faint", count(total, "file")), lineCounts(sum("added"), sum("deleted"))];
}

function diffBody(view, whenEmpty) {
  if (view.failure) return h("p.empty.bad", view.failure.message);
  if (!view.review) return h("p.empty", "Comparing…");
  const unlisted = view.review.count - view.review.files.length;
  return [
    view.review.count === 0 && !view.review.branches && h("p.empty", whenEmpty),
    unlisted > 0 && h("p.caution", `This list leaves out ${count(unlisted, "more file")}. `, h("code", "sandbox-mcp diff"), " prints all."),
    fileCards(view),
  ];
}

// noteUpdates remembers which files differ from the diff that was on the screen before.
function noteUpdates(view, review) {
  if (!view.review?.count || !review.count) {
    view.updated.clear();
    return;
  }
  const before = new Map(view.review.files.map((file) => [fileKey(file), JSON.stringify(file)]));
  for (const file of review.files) {
    if (before.get(fileKey(file)) !== JSON.stringify(file)) view.updated.add(fileKey(file));
  }
}

