// Command typecheck checks the types of packages, and of all that they import, for other platforms. It reads
// only source, so it takes a fraction of the time of a cross-build with an empty cache. It does not link.
//
//	usage: typecheck PACKAGE OS/ARCH...
package main

import (
	"fmt"
	"log"
	"os"
	"strings"

	"golang.org/x/tools/go/packages"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) < 3 {
		log.Fatal("usage: typecheck PACKAGE OS/ARCH...")
	}
	for _, platform := range os.Args[2:] {
		system, arch, _ := strings.Cut(platform, "/")
		loaded, err := packages.Load(&packages.Config{
			// With NeedDeps, the types of imports come from source and not from the compiler.
			Mode: packages.NeedName | packages.NeedImports | packages.NeedDeps | packages.NeedTypes | packages.NeedTypesSizes,
			Env:  append(os.Environ(), "GOOS="+system, "GOARCH="+arch, "CGO_ENABLED=0"),
		}, os.Args[1])
		if err != nil {
			log.Fatal(err)
		}
		if len(loaded) == 0 || packages.PrintErrors(loaded) > 0 {
			log.Fatalf("%s does not compile for %s", os.Args[1], platform)
		}
		fmt.Println("the types are right for", platform)
	}
}
