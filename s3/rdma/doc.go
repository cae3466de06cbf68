// Package rdma lets an S3 server move the bytes of GET and PUT by RDMA, with no
// proprietary library. It also has the client's end. docs/s3-rdma.md describes
// the protocol, and examples/s3rdma is a whole server.
//
// A client names a window of its memory in a token. The server writes the object
// there, or reads it from there, and only then answers. A handler that has
// checked the request's signature needs these calls:
//
//	if rdma.IsControl(r) {
//		server.ServeControl(w, r, accessKey)
//		return
//	}
//	window, err := server.Window(r, accessKey) // nil and nil without a token
//
//	// GET: where err is ErrDeclined, call Decline and send the body as usual.
//	n, err := window.Send(ctx, file, offset, length)
//	rdma.ReplyGet(w.Header(), http.StatusOK, n)
//
//	// PUT: after any error, store nothing.
//	n, err := window.Receive(ctx, temporary)
//	rdma.ReplyPut(w.Header())
//
// WriteError answers with any error of this package, and Status gives its code
// to a server that words errors itself.
//
// Reliable connections work on any device. The DC descriptors of NVIDIA's
// cuObject are served only on an mlx5 adapter that has passed a self-test, and
// that code has not run on hardware. Everything else is declined.
//
// Every type is safe for concurrent use.
package rdma
