// Which language a file is in. The library knows most extensions itself.

/** These are loaded when they are first needed. renew-libraries.sh fetches them. */
export const EXTRA_LANGUAGES = ["cmake", "dart", "dockerfile", "elixir", "groovy", "haskell", "nix", "powershell", "protobuf", "scala"];

/** By extension, or by the whole name if it has none. */
const LANGUAGES = new Map(Object.entries({
  bats: "bash", cfg: "ini", containerfile: "dockerfile", csproj: "xml", ex: "elixir", exs: "elixir", gemfile: "ruby", gnumakefile: "makefile",
  gradle: "groovy", hs: "haskell", htm: "xml", jenkinsfile: "groovy", m: "objectivec", proto: "protobuf", ps1: "powershell", pyi: "python",
  rakefile: "ruby", sbt: "scala", svelte: "xml", vue: "xml",
}));

/**
 * @param {string} path
 * @param {string} text
 */
export function languageOf(path, text) {
  const name = path.slice(path.lastIndexOf("/") + 1).toLowerCase(), extension = name.slice(name.lastIndexOf(".") + 1);
  if (name === "cmakelists.txt") return "cmake";
  const interpreter = extension === name && /^#!.*\b(python|node|ruby|perl|bash|sh)[\d.]*\b/.exec(text)?.[1];
  if (interpreter) return interpreter === "node" ? "javascript" : interpreter;
  return LANGUAGES.get(extension) ?? extension;
}
