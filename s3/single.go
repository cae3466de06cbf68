package s3

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/headrace/headrace"
)

// A PUT by RDMA has no body, so a server that ignores both its token and its
// checksum stores an empty object. Until the server has shown that it does not,
// such a PUT never names a key that may hold something. That goes as a multipart
// upload, whose parts replace nothing.

// single stores an object of one part.
func (u *upload) single(ctx context.Context, size int64) (etag string, err error) {
	if size > 0 && !u.direct.proven.Load() {
		if u.noToken = u.whyNotDirect(ctx); u.noToken == nil {
			if _, err = u.stat(ctx, u.Location); isTransient(err) {
				return "", err
			}
			u.isNew = errors.Is(err, fs.ErrNotExist)
		}
		if u.noToken == nil && !u.isNew {
			if etag, err = u.multipart(ctx, size); u.id != "" || !isUnsupported(err) {
				return etag, err
			}
			u.noToken = &headrace.PathError{Transport: headrace.RDMA, Err: fmt.Errorf("it takes a multipart upload to replace an object safely, but %w", err)}
		}
	}
	err = u.eachPart(ctx, u.parts, u.sendPart)
	if err != nil && u.mayBeEmpty && size > 0 {
		u.removeEmpty(ctx)
	}
	return u.etags[0], err
}

func isUnsupported(err error) bool {
	refused, ok := errors.AsType[*Error](err)
	return ok && (refused.Status == http.StatusNotImplemented || refused.Status == http.StatusMethodNotAllowed)
}

// noteTokenFailure takes the error of an object's one PUT, which had a token.
func (u *upload) noteTokenFailure(err error) {
	_, unanswered := errors.AsType[*linkError](err)
	u.mayBeEmpty = u.mayBeEmpty || errors.Is(err, errIgnored) && u.etags[0] != "" || unanswered && u.isNew
}

// removeEmpty is for a server that may have ignored both a token and a checksum,
// and has then not been given the real bytes.
func (u *upload) removeEmpty(ctx context.Context) {
	ctx, cancel := u.cleanup(ctx)
	defer cancel()
	o, err := u.stat(ctx, u.Location)
	if err == nil && o.Size == 0 && (u.etags[0] == "" || o.ETag == unquoted(u.etags[0])) {
		err = u.call(ctx, u.Bucket, func(inRegion func(*sdk.Options)) error {
			_, err := u.api.DeleteObject(ctx, &sdk.DeleteObjectInput{Bucket: &u.Bucket, Key: &u.Key}, inRegion)
			return err
		})
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		u.config.Logger.Warn("the server may have ignored an RDMA token and stored an empty object, which could not be removed", "object", u.String(), "reason", err.Error())
	}
}
