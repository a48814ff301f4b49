// The search: a path is found if each word that is typed is one of the things that its steps can be called.

/** As a pattern might name a step, and by the chosen row's token there and any name that the user gave it. */
function spellings(step) {
  const { name, port, at } = step;
  const { whole, is_head: isHead } = component(name);
  const names = ["", name, whole, name.replace(/\d+$/, "_"), isHead ? "head" : /^m\d/.test(name) ? "mlp" : name];
  const places = known(at) ? [at, ...slotsAt(at)].map((place) => `@${place}`) : [];
  const written = names
    .flatMap((one) => [one, `${one}:${port}`])
    .flatMap((one) => [one, ...places.map((p) => one + p)]);
  const words = [...(known(at) ? tokensAt(at) : []), ...(own(data.labels, name)?.split(" ") ?? [])];
  return [...written, ...words.map((word) => word.trim())].map((word) => word.toLowerCase());
}

/** The names in one word, such as m0-2@changed,9.9. A lone comma is a token. */
function alternatives(word) {
  const names = word.split(",").flatMap((name) => {
    const [, letter, low, high, rest] = name.match(/^([a-z]*)(\d{1,3})-(\d{1,3})(.*)$/) ?? [];
    return low ? Array.from({ length: high - low + 1 }, (_, i) => `${letter}${+low + i}${rest}`) : name;
  });
  return [word, ...names.filter(Boolean)];
}

/** A test of paths. It heeds a pattern's clauses, but not the order of its words, nor those that may be absent. */
function searchFor(text) {
  const terms = [
    ...text
      .toLowerCase()
      .replace(/["“”]/g, " ")
      .matchAll(/(?:(through|avoiding|order)\s+)?(\S+)/g),
  ];
  return (path) => {
    const called = new Set(path.steps.flatMap(spellings));
    return terms.every(([, clause, word]) => {
      if (clause === "order") return alternatives(word).includes(String(path.order));
      if (word === "..." || /.[*?]$/.test(word)) return true;
      return alternatives(word).some((name) => called.has(name)) !== (clause === "avoiding");
    });
  };
}

/** Largest first. If none of a list fits, the search goes on to every path of the page, some of which have positions. */
function pathsListed() {
  const listed = pathsOf(chosenSet() ?? ranking);
  if (!state.search.trim()) return listed;
  const fits = searchFor(state.search);
  const found = listed.filter(fits);
  if (found.length || chosenSet()) return found;
  return Object.values(account.paths)
    .filter(fits)
    .sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
}
