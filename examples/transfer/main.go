// Transfer moves memory between two processes. Run it with no arguments to
// export a buffer, and again with the arguments that it prints to read that.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/headrace/headrace"
)

func main() {
	ctx := context.Background()
	engine := must(headrace.New(headrace.Config{Listen: "localhost:0"}))
	defer engine.Close()
	if len(os.Args) < 3 {
		region := must(engine.Register([]byte("hello from the other process")))
		export := must(region.Export(headrace.ExportConfig{Rights: headrace.Read}))
		fmt.Println(engine.Addr(), export.Token())
		<-must(engine.Accept(ctx)).Done() // the engine serves; wait until the reader has left
		return
	}
	peer := must(engine.Connect(ctx, os.Args[1]))
	remote := must(peer.Attach(ctx, os.Args[2]))
	local := must(engine.Alloc(remote.Size()))
	result := must(remote.Read(ctx, local, []headrace.Span{{Length: remote.Size()}}))
	fmt.Printf("%s, over %v\n", local.Bytes(), result.Transport)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
