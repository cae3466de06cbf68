package gateway

import (
	"net/http"
	"slices"
	"strings"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/internal/checksum"
)

// A target is what the path of a request names.
type target int

const (
	service target = iota
	bucket
	object
)

// An operation takes only the parameters and x-amz- headers that it lists, so
// that no feature which the gateway lacks can seem to have worked.
type operation struct {
	name   string
	method string
	target target
	// selector is the parameter that tells it from the operations after it.
	selector string
	// copies means that it has x-amz-copy-source.
	copies     bool
	parameters []string
	headers    []string
	run        func(*call) error
}

// A name that ends in a hyphen stands for all that begin so, and checksums for the header of each algorithm.
// conditions marks a write that looks at HTTP's own If- headers.
const checksums, conditions = "checksum-*", "if-*"

var (
	listing   = []string{"prefix", "delimiter", "encoding-type"}
	reading   = slices.Concat([]string{"partNumber", "versionId"}, overrides())
	digesting = []string{checksums, "sdk-checksum-algorithm", "trailer", "decoded-content-length"}
	creating  = []string{"meta-", "checksum-algorithm"}
	copying   = []string{
		"copy-source", "copy-source-if-match", "copy-source-if-none-match", "copy-source-if-modified-since", "copy-source-if-unmodified-since",
	}
	fetching = []string{"checksum-mode", "rdma-", "te"}
)

var operations = []operation{
	{"ListBuckets", http.MethodGet, service, "", false, []string{"prefix", "max-buckets", "continuation-token", "bucket-region"}, nil, (*call).listBuckets},

	{"CreateBucket", http.MethodPut, bucket, "", false, nil, digesting, (*call).createBucket},
	{"HeadBucket", http.MethodHead, bucket, "", false, nil, nil, (*call).headBucket},
	{"DeleteBucket", http.MethodDelete, bucket, "", false, nil, nil, (*call).deleteBucket},
	{"DeleteObjects", http.MethodPost, bucket, "delete", false, nil, digesting, (*call).deleteObjects},
	{"GetBucketLocation", http.MethodGet, bucket, "location", false, nil, nil, (*call).getBucketLocation},
	{"GetBucketVersioning", http.MethodGet, bucket, "versioning", false, nil, nil, (*call).getBucketVersioning},
	{"ListMultipartUploads", http.MethodGet, bucket, "uploads", false, append([]string{"max-uploads", "key-marker", "upload-id-marker"}, listing...), nil, (*call).listUploads},
	{"ListObjectVersions", http.MethodGet, bucket, "versions", false, append([]string{"max-keys", "key-marker", "version-id-marker"}, listing...), nil, (*call).listVersions},
	{"ListObjectsV2", http.MethodGet, bucket, "list-type", false, append([]string{"max-keys", "start-after", "continuation-token", "fetch-owner"}, listing...), nil, (*call).listObjectsV2},
	{"ListObjects", http.MethodGet, bucket, "", false, append([]string{"max-keys", "marker"}, listing...), nil, (*call).listObjects},

	{"ListParts", http.MethodGet, object, "uploadId", false, []string{"max-parts", "part-number-marker"}, nil, (*call).listParts},
	{"GetObjectTagging", http.MethodGet, object, "tagging", false, []string{"versionId"}, nil, (*call).getObjectTagging},
	{"GetObject", http.MethodGet, object, "", false, reading, fetching, (*call).getObject},
	{"HeadObject", http.MethodHead, object, "", false, reading, fetching, (*call).getObject},
	{"UploadPartCopy", http.MethodPut, object, "uploadId", true, []string{"partNumber"}, append([]string{"copy-source-range"}, copying...), (*call).uploadPartCopy},
	{"UploadPart", http.MethodPut, object, "uploadId", false, []string{"partNumber"}, append([]string{"rdma-", "checksum-algorithm", "checksum-type"}, digesting...), (*call).uploadPart},
	{"CopyObject", http.MethodPut, object, "", true, nil, slices.Concat(creating, copying, []string{"metadata-directive", conditions}), (*call).copyObject},
	{"PutObject", http.MethodPut, object, "", false, nil, slices.Concat(creating, digesting, []string{"rdma-", conditions}), (*call).putObject},
	{"CreateMultipartUpload", http.MethodPost, object, "uploads", false, nil, append([]string{"checksum-type", "metadata-directive"}, creating...), (*call).createUpload},
	{"CompleteMultipartUpload", http.MethodPost, object, "uploadId", false, nil, []string{checksums, "checksum-algorithm", "checksum-type", "mp-object-size", conditions}, (*call).completeUpload},
	{"AbortMultipartUpload", http.MethodDelete, object, "uploadId", false, nil, nil, (*call).abortUpload},
	{"DeleteObject", http.MethodDelete, object, "", false, []string{"versionId"}, []string{conditions}, (*call).deleteObject},
}

// harmless holds the x-amz- headers that ask for nothing which the gateway does
// not do anyway: with one of these values, or with any if there are none.
var harmless = map[string][]string{
	"date": nil, "content-sha256": nil, "security-token": nil, "user-agent": nil, "api-version": nil, "request-payer": nil,

	"acl":                         {"", "private", "bucket-owner-read", "bucket-owner-full-control"},
	"storage-class":               {"", "STANDARD"},
	"tagging":                     {""},
	"tagging-directive":           {"COPY", "REPLACE"},
	"object-annotation-directive": {"COPY", "EXCLUDE"},
	"object-ownership":            {"BucketOwnerEnforced"},
	"bucket-object-lock-enabled":  {"false", "False"},
	"bypass-governance-retention": nil,
	"optional-object-attributes":  {"RestoreStatus"},
}

func (c *call) route() (*operation, error) {
	target := object
	if c.bucketName == "" && c.key == "" {
		target = service
	} else if c.key == "" {
		target = bucket
	}
	_, copies := c.r.Header["X-Amz-Copy-Source"]
	for i := range operations {
		op := &operations[i]
		if op.method == c.r.Method && op.target == target && op.copies == copies && (op.selector == "" || c.query.Has(op.selector)) {
			return op, op.admit(c)
		}
	}
	return nil, fault.NotImplemented.Errorf("The gateway does not implement this operation.")
}

func (op *operation) admit(c *call) error {
	for name := range c.query {
		if name != op.selector && name != "x-id" && !slices.Contains(op.parameters, name) {
			return fault.NotImplemented.Errorf("The gateway does not implement %s with the parameter %q.", op.method, name)
		}
	}
	for header, values := range c.r.Header {
		if op.overlooks(header) {
			return fault.NotImplemented.Errorf("The gateway does not implement %s with the header %s.", op.name, header)
		}
		name, ok := strings.CutPrefix(strings.ToLower(header), "x-amz-")
		if !ok || slices.ContainsFunc(op.headers, func(taken string) bool {
			return name == taken || strings.HasSuffix(taken, "-") && strings.HasPrefix(name, taken) ||
				taken == checksums && checksum.OfHeader(header) != checksum.None
		}) {
			continue
		}
		if allowed, ok := harmless[name]; !ok {
			return fault.NotImplemented.Errorf("The gateway does not implement %s with the header x-amz-%s.", op.name, name)
		} else if value := strings.Join(values, ","); allowed != nil && !slices.Contains(allowed, value) {
			return fault.NotImplemented.Errorf("The gateway does not implement x-amz-%s: %q.", name, value)
		}
	}
	return nil
}

// overlooks reports whether one of HTTP's own headers restricts a write in a way that op would not obey.
func (op *operation) overlooks(header string) bool {
	writes := op.method != http.MethodGet && op.method != http.MethodHead
	switch header {
	case "If-Match", "If-None-Match", "If-Unmodified-Since":
		return writes && !slices.Contains(op.headers, conditions)
	case "Content-Range":
		return writes
	}
	return false
}
